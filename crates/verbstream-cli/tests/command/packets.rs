//! `capture` and `replay`.

use std::fs::{self, File};
use std::net::UdpSocket;
use std::path::Path;
use std::time::{Duration, SystemTime};

use rustix::process::Signal;
use verbstream_udp::capture::{Reader, Writer};

use crate::run::{run, shm, start, under};

/// Packet `n` has `100 + n` bytes of that value, and comes `n` milliseconds after the first.
pub(crate) fn write_capture(path: &Path, packets: u8) -> Vec<Vec<u8>> {
    let mut writer = Writer::new(File::create(path).unwrap()).unwrap();
    let (from, to) = ("192.0.2.1:1".parse().unwrap(), "192.0.2.2:2".parse().unwrap());
    let write = |n: u8| {
        let payload = vec![n; 100 + usize::from(n)];
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(n.into());
        writer.write(&payload, from, to, time).unwrap();
        payload
    };
    (0..packets).map(write).collect()
}

fn payloads(path: &Path) -> Vec<Vec<u8>> {
    let mut reader = Reader::new(File::open(path).unwrap()).unwrap();
    std::iter::from_fn(|| reader.next_packet().unwrap().map(|packet| packet.payload.to_vec()))
        .collect()
}

#[test]
fn a_replay_is_captured_whole_and_no_faster_than_it_was_recorded() {
    let folder = tempfile::tempdir().unwrap();
    let (first, second) = (folder.path().join("first"), folder.path().join("second"));
    let sent = write_capture(&first, 101);
    let mut capture =
        start(&format!("capture udp://127.0.0.1:0 --count 101 --json -w {}", second.display()));
    let replayed = run(&format!("replay --json {} {}", first.display(), capture.address()))
        .assert(0, "")
        .json();
    let captured = capture.finish().assert(0, "").json();
    for summary in [&replayed, &captured] {
        assert_eq!(
            (summary["packets"].as_u64(), summary["bytes"].as_u64()),
            (Some(101), Some(15_150))
        );
    }
    assert!(replayed["seconds"].as_f64().unwrap() >= 0.1);
    assert_eq!(payloads(&second), sent);
}

#[test]
fn what_arrived_before_ctrl_c_is_in_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out");
    let mut capture = start(&format!("capture udp://127.0.0.1:0 -w {}", path.display()));
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.send_to(b"before", capture.address().strip_prefix("udp://").unwrap()).unwrap();
    capture.interrupt();
    assert!(capture.finish().assert(0, "").stdout.starts_with(b"1 packets, 6 bytes"));
    assert_eq!(payloads(&path), [b"before"]);
}

#[test]
fn a_full_disk_leaves_a_file_of_whole_packets() {
    let folder = tempfile::tempdir().unwrap();
    let (input, output) = (folder.path().join("in"), folder.path().join("out"));
    let sent = write_capture(&input, 200);
    let arguments = format!("capture pcap://{} -w {}", input.display(), output.display());
    under(&["prlimit", "--fsize=10001"], &arguments).finish().assert(1, "last packet that fitted");
    let kept = payloads(&output);
    assert!(kept.len() > 40 && sent.starts_with(&kept), "{} were kept", kept.len());
}

#[test]
fn a_full_disk_keeps_what_the_standard_output_was_appended_to() {
    let folder = tempfile::tempdir().unwrap();
    let (input, output) = (folder.path().join("in"), folder.path().join("out"));
    let (earlier, sent) = (write_capture(&output, 40), write_capture(&input, 200));
    let append = format!(r#"exec "$0" "$@" >>{}"#, output.display());
    let arguments = format!("capture pcap://{} -w -", input.display());
    under(&["prlimit", "--fsize=10001", "sh", "-c", &append], &arguments).finish().assert(1, "");
    let kept = payloads(&output);
    assert!(kept.len() > 40 && [earlier, sent].concat().starts_with(&kept), "{}", kept.len());
}

#[test]
fn a_capture_is_never_written_over_its_own_input() {
    let folder = tempfile::tempdir().unwrap();
    let (input, link) = (folder.path().join("in"), folder.path().join("link"));
    let sent = write_capture(&input, 3);
    fs::hard_link(&input, &link).unwrap();
    run(&format!("capture pcap://{} -w {}", input.display(), link.display())).assert(2, "destroy");
    assert_eq!(payloads(&input), sent);
}

#[test]
fn a_cut_off_capture_gives_its_whole_packets_and_a_status_of_its_own() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("in");
    let sent = write_capture(&path, 3);
    let whole = fs::read(&path).unwrap();
    fs::write(&path, &whole[..whole.len() - 20]).unwrap();
    let captured = run(&format!("capture --json pcap://{}", path.display()));
    assert_eq!(captured.assert(5, "").json()["packets"], 2);

    let mut receiver = start(&format!("recv {}", shm()));
    run(&format!("replay --fast {} {}", path.display(), receiver.address())).assert(5, "");
    assert_eq!(receiver.finish().assert(4, "").stdout, sent[..2].concat());
}

#[test]
fn a_capture_that_is_held_up_and_stopped_accounts_for_every_packet() {
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        // Nothing reads its output yet, so its socket fills.
        let mut capture = start("capture udp://127.0.0.1:0 --json -w -");
        let sender = start(&format!("send {} --size 16", capture.address()));
        sender.feed(vec![0; 16 * 40_000]).finish().assert(0, "");
        capture.signal(signal);
        let finished = capture.finish();
        let report = finished.assert(0, "").stderr.lines().last().unwrap();
        let report: serde_json::Value = serde_json::from_str(report).unwrap();
        let count = |value: &serde_json::Value| value.as_u64().unwrap();
        let drops: u64 = report["drops"].as_object().unwrap().values().map(count).sum();
        assert_eq!(count(&report["packets"]) + drops, 40_000);
    }
}

#[test]
fn no_packets_always_has_a_reason() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let addr = format!("pcap://{}", file.path().display());
    write_capture(file.path(), 0);
    run(&format!("recv {addr}")).assert(0, "no frames");
    write_capture(file.path(), 3);
    run(&format!("recv {addr} --port 9")).assert(0, "3 UDP to other ports");
    let replay = format!("replay {} udp://127.0.0.1:9", file.path().display());
    for command in [format!("capture {addr}"), replay] {
        let report = run(&format!("{command} --port 9 --json")).json();
        assert_eq!(report["skipped"]["UDP to other ports"], 3);
    }
}

#[test]
fn a_long_gap_may_be_capped() {
    let file = tempfile::NamedTempFile::new().unwrap();
    write_capture(file.path(), 3);
    let mut receiver = start(&format!("recv {}", shm()));
    // Each gap would outlast the test's deadline.
    let options = "--speed 0.000001 --max-gap 0.001";
    run(&format!("replay {} {} {options}", file.path().display(), receiver.address()))
        .assert(0, "");
    assert_eq!(receiver.finish().stdout.len(), 303);
}
