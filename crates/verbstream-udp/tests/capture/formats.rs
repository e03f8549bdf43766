//! The forms that a sound capture takes.

use std::io::{self, Read};
use std::time::{Duration, UNIX_EPOCH};

use verbstream_udp::capture::Reader;

use crate::support::Order::{Big, Little};
use crate::support::{RAW, drain, gzip, ip, pcap, piece6, read, udp};

#[test]
fn pcap_has_either_byte_order_and_either_resolution() {
    for order in [Little, Big] {
        for (magic, nanoseconds) in [(0xa1b2_c3d4, 5000), (0xa1b2_3c4d, 5)] {
            let record = order.record((4_000_000_000, 5), &ip(9, b"one"), 0);
            let outcome = read(&[order.header(magic, RAW), record].concat());
            outcome.is(&[b"one"], [0; 3]);
            assert_eq!(
                outcome.times,
                [Some(UNIX_EPOCH + Duration::new(4_000_000_000, nanoseconds))]
            );
            assert_eq!(outcome.ends[0].map(|end| end.to_string()), ["10.0.0.1:7", "10.0.0.2:9"]);
        }
    }
}

#[test]
fn every_link_header_is_passed() {
    let (v4, v6) = (ip(9, b"one"), piece6(0, 17, 0, true, &udp(9, b"one")));
    let cases: [(u16, &[&[u8]]); 11] = [
        (1, &[&[2; 12], &[0x81, 0, 0, 5, 8, 0], &v4, &[0xee; 4]]),
        (101, &[&v6]),
        (228, &[&v4]),
        (229, &[&v6]),
        (0, &[&[2, 0, 0, 0], &v4]),
        (0, &[&[30, 0, 0, 0], &v6]),
        (108, &[&[0, 0, 0, 24], &v6]),
        (113, &[&[2; 14], &[8, 0], &v4]),
        (113, &[&[2; 14], &[0x81, 0, 0, 5, 0x86, 0xdd], &v6]),
        (276, &[&[8, 0], &[2; 18], &v4]),
        (276, &[&[0x81, 0], &[2; 18], &[0, 5, 8, 0], &v4]),
    ];
    for (link, parts) in cases {
        read(&pcap(link, &[parts.concat()])).is(&[b"one"], [0; 3]);
    }
}

#[test]
fn each_section_and_interface_has_its_own_order_link_and_clock() {
    let resolution = |exponent| [(9, 2), (1, 2), (exponent, 1), (0, 3)];
    let name_and_offset = [(2, 2), (3, 2), (0, 4), (14, 2), (8, 2), (-2i64 as u64, 8), (0, 4)];
    let mut file = Vec::new();
    for (order, swap) in [(Little, 0), (Big, 1)] {
        let mut interfaces = [order.interface(RAW, &[]), order.interface(0, &resolution(0x8a))];
        interfaces.rotate_left(swap as usize);
        file.extend([order.section(), interfaces.concat()]);
        file.push(order.block(0xbad, &[], &vec![6; 300_000]));
        file.push(order.interface(RAW, &resolution(12)));
        file.push(order.interface(RAW, &name_and_offset));
        file.push(order.packet(swap, 5_000_000_000, &ip(9, b"a")));
        file.push(order.packet(1 - swap, 1536, &[&[2, 0, 0, 0], &ip(9, b"b")[..]].concat()));
        file.push(order.packet(2, 7_000_000_000, &ip(9, b"c")));
        file.push(order.packet(3, 3_000_000, &ip(9, b"d")));
    }
    let outcome = read(&file.concat());
    outcome.is(&[&b"a"[..], b"b", b"c", b"d"].repeat(2), [0; 3]);
    let times = [5_000_000, 1500, 7, 1000].map(|ms| Some(UNIX_EPOCH + Duration::from_millis(ms)));
    assert_eq!(outcome.times, times.repeat(2));
}

#[test]
fn simple_and_obsolete_packet_blocks_are_read() {
    let frame = ip(9, b"one");
    let simple = Big.block(3, &[(31, 4)], &frame);
    let obsolete = Big.block(2, &[(0, 2), (5, 2), (0, 8), (31, 4), (31, 4)], &frame);
    let outcome = read(&[Big.section(), Big.interface(RAW, &[]), simple, obsolete].concat());
    outcome.is(&[b"one", b"one"], [0; 3]);
    assert_eq!(outcome.times, [None, Some(UNIX_EPOCH)]);
}

/// Gives one byte at a time, each after an interruption.
struct Trickle<'a>(&'a [u8], bool);

impl Read for Trickle<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.1 = !self.1;
        if self.1 {
            Err(io::ErrorKind::Interrupted.into())
        } else {
            (&mut self.0).take(1).read(into)
        }
    }
}

#[test]
fn gzip_of_several_members_and_short_reads_change_nothing() {
    let plain = pcap(RAW, &[ip(9, b"one"), ip(9, b""), ip(9, &[3; 65_507])]);
    for file in [gzip(&plain), [gzip(&plain[..50]), gzip(&plain[50..])].concat(), plain] {
        for outcome in [read(&file), drain(Reader::new(Trickle(&file, false)))] {
            outcome.is(&[b"one", b"", &[3; 65_507]], [0; 3]);
        }
    }
}

#[test]
fn drops_are_counted_by_cause_and_only_for_wanted_ports() {
    let mut file = Little.header(0xa1b2_c3d4, RAW);
    for port in [9, 10, 11] {
        let frame = ip(port, &[port as u8]);
        let mut tcp = frame.clone();
        tcp[9] = 6;
        for (frame, snapped) in [(&frame[..], 1), (&frame, 2), (&frame[..28], 0), (&tcp, 1)] {
            file.extend(Little.record((0, 0), frame, snapped));
        }
        // Only the padding is lost.
        file.extend(Little.record((0, 0), &[frame, vec![0; 300_000]].concat(), 1));
    }
    read(&file).is(&[&[9], &[10], &[11]], [6, 3, 0]);
    let filtered = Reader::new(&file[..]).map(|reader| reader.port_filter([11, 12, 9]));
    drain(filtered).is(&[&[9], &[11]], [4, 2, 0]);
}
