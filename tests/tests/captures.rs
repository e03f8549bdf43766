//! `pcap://` through the receive calls. The formats are tested in `verbstream-udp`.

use std::fs::File;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures::TryStreamExt;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{CWD, Mode, mkfifoat};
use tempfile::TempDir;
use verbstream::{
    Addr, Config, Connection, ErrorKind, Listener, RecvQueue, SendQueue, TryRecvError,
};
use verbstream_tests::{KIB, MIB, assert_error};
use verbstream_udp::capture::Writer;

const SOURCE: &str = "192.0.2.1:5000";
/// The header of a written capture, and the block of a packet without its payload.
const HEADER: usize = 60;
const OVERHEAD: usize = 60;

fn destination(number: u32) -> SocketAddr {
    ([239, 1, 1, 1], 7000 + (number % 3) as u16).into()
}

fn time(number: u32) -> SystemTime {
    UNIX_EPOCH + Duration::new(1_800_000_000, number)
}

fn payload(number: u32, len: usize) -> Vec<u8> {
    number.to_le_bytes().repeat(len / 4)
}

fn write(writer: &mut Writer<impl Write>, numbers: Range<u32>, len: usize) {
    for n in numbers {
        writer.write(&payload(n, len), SOURCE.parse().unwrap(), destination(n), time(n)).unwrap();
    }
}

/// A path in a directory of its own.
struct Capture(TempDir);

impl Capture {
    fn with(bytes: &[u8]) -> Self {
        let capture = Self(TempDir::new().unwrap());
        std::fs::write(capture.path(), bytes).unwrap();
        capture
    }

    fn numbered(count: u32, len: usize) -> Self {
        let mut writer = Writer::new(Vec::new()).unwrap();
        write(&mut writer, 0..count, len);
        Self::with(&writer.finish().unwrap())
    }

    fn fifo() -> Self {
        let capture = Self(TempDir::new().unwrap());
        mkfifoat(CWD, capture.path(), Mode::RWXU).unwrap();
        capture
    }

    fn path(&self) -> String {
        format!("{}/run 1: ü?%20#.txt", self.0.path().display())
    }

    fn addr(&self) -> String {
        format!("pcap://{}", self.path())
    }

    fn open(&self) -> File {
        File::options().write(true).open(self.path()).unwrap()
    }
}

/// Takes exactly these packets, in one batch.
async fn expect(rx: &mut RecvQueue, numbers: Range<u32>, len: usize) {
    let batch = rx.next_batch_exact(numbers.len()).await.unwrap().unwrap();
    assert_eq!(batch.len(), numbers.len());
    for (message, n) in batch.into_iter().zip(numbers) {
        assert_eq!(message, payload(n, len));
        assert_eq!(message.source(), SOURCE.parse().ok());
        assert_eq!(
            (message.destination(), message.timestamp()),
            (Some(destination(n)), Some(time(n)))
        );
    }
}

#[tokio::test]
async fn a_file_of_many_windows_arrives_whole_in_place_and_then_ends() {
    for (count, len, step) in [(30_000, 0, 50), (30_000, 200, 1000), (100, 65_504, 1)] {
        let capture = Capture::numbered(count, len);
        let mut rx = RecvQueue::bind(capture.addr()).await.unwrap();
        assert_eq!(rx.local_addr().unwrap().to_string(), capture.addr());
        for first in (0..count).step_by(step) {
            assert!(rx.waiting().unwrap() <= 8192.min(MIB / len.max(1)));
            expect(&mut rx, first..first + step as u32, len).await;
        }
        assert!(rx.next_batch(1).await.unwrap().is_none());
        assert!(matches!(rx.try_recv(), Err(TryRecvError::Closed)));
        let stats = rx.stats();
        assert_eq!((stats.messages, stats.copied, stats.drops.total()), (count.into(), 0, 0));
    }
}

#[tokio::test]
async fn a_call_for_more_than_the_window_gathers_up_to_the_limit_and_loses_nothing() {
    let capture = Capture::numbered(6000, KIB);
    let config = Config::new().queue_depth(1).prefetch(0).spill_limit(2 * MIB);
    let mut rx = config.bind(capture.addr()).await.unwrap();
    assert!(rx.watcher().wait_for(1000).await.unwrap() >= 1000);
    expect(&mut rx, 0..1500, KIB).await;
    assert_error(&rx.wait_for(3000).await.unwrap_err(), ErrorKind::Overflow, &["spill_limit"]);
    let early = rx.next_batch_within(3000, Duration::MAX).await.unwrap().unwrap().len() as u32;
    assert!((1500..2400).contains(&early), "{early}");
    expect(&mut rx, 1500 + early..4500, KIB).await;
    expect(&mut rx, 4500..6000, KIB).await;
}

#[tokio::test]
async fn owned_messages_outlive_their_chunks_and_the_queue() {
    let capture = Capture::numbered(3000, KIB);
    let mut rx = RecvQueue::bind(capture.addr()).await.unwrap();
    assert_eq!(rx.peek(1).await.unwrap().unwrap().len(), 1);
    let skipped = rx.discard().unwrap().messages as u32;
    let kept: Vec<_> = rx.into_stream().try_collect().await.unwrap();
    assert!(skipped > 0 && skipped + kept.len() as u32 == 3000);
    for (message, n) in kept.iter().zip(skipped..) {
        assert_eq!((message.to_vec(), message.timestamp()), (payload(n, KIB), Some(time(n))));
    }
}

#[tokio::test]
async fn the_filter_picks_ports_and_drops_are_counted_by_cause() {
    let capture = Capture::numbered(9, 8);
    let mut writer = Writer::new(capture.open()).unwrap();
    write(&mut writer, 0..12, 8);
    write(&mut writer, 12..15, 12);
    let patch = |n: usize, at: usize, byte: u8| {
        capture.open().write_all_at(&[byte], (HEADER + n * (OVERHEAD + 8) + at) as u64).unwrap();
    };
    // The IP length, with and without the length on the wire; and the flag for more fragments.
    [(0, 31, 99), (0, 24, 99), (2, 31, 99), (3, 31, 99), (4, 31, 99), (5, 34, 0x20)]
        .into_iter()
        .for_each(|(n, at, byte)| patch(n, at, byte));

    let config = Config::new().port_filter([7000, 7002]).max_message_size(8);
    let mut rx = config.bind(capture.addr()).await.unwrap();
    let batch = rx.next_batch_exact(99).await.unwrap().unwrap();
    assert_eq!(Vec::from_iter(batch.into_iter().map(|message| message[0])), [6, 8, 9, 11]);
    let drops = rx.stats().drops;
    assert_eq!([drops.truncated, drops.malformed, drops.fragment, drops.too_long], [1, 2, 1, 2]);
    assert_eq!(drops.total(), 6);

    let error = Config::new().port_filter([]).bind(capture.addr()).await.unwrap_err();
    assert_error(&error, ErrorKind::InvalidInput, &["port_filter"]);
}

#[tokio::test]
async fn a_file_that_is_cut_off_gives_its_whole_packets_and_then_the_offset() {
    let (capture, offset) = (Capture::numbered(3, 8), HEADER + 2 * (OVERHEAD + 8));
    capture.open().set_len(offset as u64 + 60).unwrap();
    let mut rx = RecvQueue::bind(capture.addr()).await.unwrap();
    assert_eq!(rx.wait_for(3).await.unwrap(), 2);
    expect(&mut rx, 0..2, 8).await;
    for _ in 0..2 {
        let error = rx.recv().await.unwrap_err();
        assert_error(&error, ErrorKind::CutOff, &[&capture.path(), &format!("offset {offset}")]);
        assert!(error.is_fatal());
    }
}

#[tokio::test]
async fn what_is_no_capture_fails_the_bind() {
    let (text, empty) = (Capture::with(b"time,length\n"), Capture::with(b""));
    for (addr, kind, mention) in [
        (text.addr(), ErrorKind::BadCapture, "\"time\""),
        (empty.addr(), ErrorKind::BadCapture, "empty"),
        (format!("{}x", text.addr()), ErrorKind::Io, "third slash"),
        (format!("pcap://{}", text.0.path().display()), ErrorKind::InvalidAddress, "directory"),
        ("pcap://".to_owned(), ErrorKind::InvalidAddress, "pcap://run.pcap"),
        ("pcap://a\0b".to_owned(), ErrorKind::InvalidAddress, "control characters"),
    ] {
        assert_error(&RecvQueue::bind(addr).await.unwrap_err(), kind, &[mention]);
    }
    let missing = RecvQueue::bind(format!("{}x", text.addr())).await.unwrap_err();
    assert_eq!(io::Error::from(missing).kind(), io::ErrorKind::NotFound);
}

#[tokio::test]
async fn a_capture_is_only_for_receiving() {
    let addr: Addr = "\u{feff} PCAP://Run.pcap\r\n".parse().unwrap();
    assert_eq!((addr.to_string().as_str(), addr.port()), ("pcap://Run.pcap", None));
    for error in [
        SendQueue::connect(&addr).await.unwrap_err(),
        Connection::connect(&addr).await.unwrap_err(),
        Listener::bind(&addr).await.unwrap_err(),
    ] {
        assert_error(&error, ErrorKind::InvalidAddress, &["capture", "RecvQueue::bind"]);
    }
}

#[tokio::test]
async fn a_fifo_gives_each_packet_as_it_comes_and_ends_with_its_writer() {
    let fifo = Capture::fifo();
    let mut rx = RecvQueue::bind(fifo.addr()).await.unwrap();
    assert!(matches!(rx.try_recv(), Err(TryRecvError::Empty)));
    let mut writer = Writer::new(fifo.open()).unwrap();
    // One at a time, they fill the window's chunks long before its bytes.
    for n in 0..40 {
        write(&mut writer, n..n + 1, 8);
        assert_eq!(rx.wait_for(n as usize + 1).await.unwrap(), n as usize + 1);
    }
    expect(&mut rx, 0..40, 8).await;
    drop(writer);
    assert!(rx.recv().await.unwrap().is_none());
}

#[test]
fn a_silent_fifo_holds_up_no_runtime_and_is_closed_with_the_queue() {
    // With 3 packets the thread waits for a chunk, and with fewer for the pipe.
    for packets in [0, 1, 3] {
        let fifo = Capture::fifo();
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let mut rx = runtime.block_on(Config::new().queue_depth(1).bind(fifo.addr())).unwrap();
        let mut writer = Writer::new(fifo.open()).unwrap();
        for n in 0..packets {
            write(&mut writer, n..n + 1, 8);
            runtime.block_on(rx.wait_for(2.min(n as usize + 1))).unwrap();
        }
        drop(runtime);
        drop(rx);
        let pipe = writer.finish().unwrap();
        let mut watched = [PollFd::new(&pipe, PollFlags::empty())];
        poll(&mut watched, Some(&Timespec { tv_sec: 60, tv_nsec: 0 })).unwrap();
        assert_eq!(watched[0].revents(), PollFlags::ERR, "the reading end is still open");
    }
}

/// The released `verbstream capture` wrote these files, of packets sent over loopback.
#[tokio::test]
async fn stored_captures_are_read_whole() {
    for (name, host, first_time) in [
        ("version-1-ipv4", "127.0.0.1", 1_798_700_907_980_987_117),
        ("version-1-ipv6", "[::1]", 1_798_700_907_994_758_527),
    ] {
        let addr = format!("pcap://{}/stored-captures/{name}.pcapng", env!("CARGO_MANIFEST_DIR"));
        let mut rx = RecvQueue::bind(addr).await.unwrap();
        let ends = [5000, 7148].map(|port| format!("{host}:{port}").parse().ok());
        let mut times = Vec::new();
        for len in [0, 1, 2, 3, 100, 2001] {
            let packet = rx.recv().await.unwrap().unwrap();
            assert_eq!(packet, Vec::from_iter((0..len).map(|at| (at % 251) as u8)));
            assert_eq!([packet.source(), packet.destination()], ends);
            times.push(packet.timestamp().unwrap());
        }
        assert!(times.is_sorted() && times[0] == UNIX_EPOCH + Duration::from_nanos(first_time));
        assert!(rx.recv().await.unwrap().is_none());
        assert_eq!(rx.stats().drops.total(), 0);
    }
}
