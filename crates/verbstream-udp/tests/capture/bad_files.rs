//! Files that are cut off, damaged, or no captures at all.

use verbstream_udp::capture::Error;

use crate::support::Order::Little;
use crate::support::{RAW, gzip, ip, pcap, read};

/// The records of a capture in each format. The last two of each are packets.
fn records() -> [Vec<Vec<u8>>; 2] {
    let frame = ip(9, b"one");
    let (record, block) = (Little.record((0, 0), &frame, 0), Little.packet(0, 0, &frame));
    [
        vec![pcap(RAW, &[]), record.clone(), record],
        vec![Little.section(), Little.interface(RAW, &[]), block.clone(), block],
    ]
}

#[test]
fn a_file_cut_anywhere_gives_its_whole_packets_and_then_the_offset() {
    for records in records() {
        let (file, mut start) = (records.concat(), 0);
        for (index, record) in records.iter().enumerate() {
            for len in start + 1..start + record.len() {
                let outcome = read(&file[..len]);
                assert_eq!(outcome.payloads.len(), usize::from(index + 1 == records.len()));
                let Some(Error::CutOff { offset, end, .. }) = outcome.error else {
                    panic!("{outcome:?}")
                };
                assert_eq!((offset as usize, end as usize), (start, len));
            }
            start += record.len();
            assert!(read(&file[..start]).error.is_none());
        }
    }
}

#[test]
fn gzip_that_is_cut_or_corrupt_never_ends_well() {
    let mut file = gzip(&records()[0].concat());
    for len in 1..file.len() {
        let outcome = read(&file[..len]);
        assert!(matches!(outcome.error, Some(Error::CutOff { .. })), "{len}: {outcome:?}");
        assert!(len < file.len() - 8 || outcome.payloads.len() == 2);
    }
    *file.last_mut().unwrap() ^= 1;
    assert!(matches!(read(&file).error, Some(Error::Damaged { .. })));
}

#[test]
fn damage_is_reported_with_its_offset_after_the_packets_before_it() {
    for (format, at, value, mention) in [
        (0, 11, 0x7f, "longer than 16 MiB"),
        (1, 4, 8, "impossible"),
        (1, 4, 65, "impossible"),
        (1, 8, 1, "not described"),
        (1, 20, 33, "longer than its block"),
        (1, 60, 0, "differ"),
    ] {
        let records = &records()[format];
        let mut file = records.concat();
        let start = file.len() - records.last().unwrap().len();
        file[start + at] = value;
        let outcome = read(&file);
        assert_eq!(outcome.payloads, [b"one"]);
        let text = outcome.error.unwrap().to_string();
        assert!(text.contains(mention) && text.contains(&format!("offset {start}:")), "{text}");
    }
}

#[test]
fn the_interfaces_of_a_section_are_bounded() {
    let file = |count| [Little.section(), Little.interface(RAW, &[]).repeat(count)].concat();
    read(&file(65_536)).is(&[], [0; 3]);
    assert!(matches!(read(&file(65_537)).error, Some(Error::Damaged { .. })));
}

#[test]
fn other_files_and_links_are_named() {
    assert!(matches!(read(b"").error, Some(Error::Empty)));
    assert!(matches!(read(&gzip(b"time,len")).error, Some(Error::NotACapture(s)) if s == *b"time"));
    assert!(matches!(read(&pcap(127, &[])).error, Some(Error::LinkType(127))));

    let frame = ip(9, b"one");
    let radio =
        [Little.section(), Little.interface(127, &[]), Little.packet(0, 0, &frame)].concat();
    assert!(matches!(read(&radio).error, Some(Error::LinkType(127))));
    let mixed = [radio, Little.interface(RAW, &[]), Little.packet(1, 0, &frame)].concat();
    read(&mixed).is(&[b"one"], [0, 1, 0]);
}
