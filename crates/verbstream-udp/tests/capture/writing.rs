//! The writer.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::{Duration, UNIX_EPOCH};

use verbstream_udp::capture::Writer;

use crate::support::read;

/// The section and the interface, and then the fields of a packet's block.
const FIRST_FRAME: usize = 60 + 28;

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

fn is_summed(parts: &[&[u8]]) -> bool {
    let word = |pair: &[u8]| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0));
    parts.concat().chunks(2).map(word).sum::<u64>().is_multiple_of(0xffff)
}

#[test]
fn what_is_written_is_read_back_and_has_valid_checksums() {
    let time = UNIX_EPOCH + Duration::new(1_800_000_000, 123_456_789);
    for (given, written, longest) in [
        (["10.0.0.1:7", "239.1.1.1:9"], ["10.0.0.1:7", "239.1.1.1:9"], 65_507),
        (["[::ffff:10.0.0.1]:7", "10.0.0.2:9"], ["10.0.0.1:7", "10.0.0.2:9"], 65_507),
        (["[fd00::1]:7", "[ff02::1]:9"], ["[fd00::1]:7", "[ff02::1]:9"], 65_527),
        (["10.0.0.1:7", "[::]:9"], ["[::ffff:10.0.0.1]:7", "[::]:9"], 65_527),
    ] {
        let [from, to] = given.map(address);
        for len in [0, 1, 2, longest] {
            let (mut writer, payload) = (Writer::new(Vec::new()).unwrap(), vec![0xfe; len]);
            for (payload, time) in
                [(&vec![0; longest + 1], time), (&payload, UNIX_EPOCH - Duration::from_secs(1))]
            {
                let refused = writer.write(payload, from, to, time).unwrap_err();
                assert_eq!(refused.kind(), ErrorKind::InvalidInput);
            }
            writer.write(&payload, from, to, time).unwrap();
            let file = writer.finish().unwrap();
            let outcome = read(&file);
            outcome.is(&[&payload], [0; 3]);
            assert_eq!((outcome.ends[0], outcome.times[0]), (written.map(address), Some(time)));

            let frame = &file[FIRST_FRAME..];
            let (start, header) = if frame[0] == 0x45 { (12, 20) } else { (8, 40) };
            assert!(header == 40 || is_summed(&[&frame[..header]]));
            let udp_len = (8 + len as u16).to_be_bytes();
            assert!(is_summed(&[&[0, 17], &udp_len, &frame[start..header + 8 + len]]));
        }
    }
}

#[test]
fn a_write_that_stops_halfway_leaves_the_earlier_packets_readable() {
    let (mut disk, end) = ([0; 150], address("10.0.0.1:7"));
    let mut writer = Writer::new(&mut disk[..]).unwrap();
    let results = [b"one", b"two", b"six"].map(|data| writer.write(data, end, end, UNIX_EPOCH));
    let kinds = results.map(|result| result.err().map(|error| error.kind()));
    assert_eq!(kinds, [None, Some(ErrorKind::WriteZero), Some(ErrorKind::Other)]);
    assert_eq!(read(&disk).payloads, [b"one"]);
}
