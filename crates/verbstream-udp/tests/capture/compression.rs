//! Captures in each compression format. Those in gzip have further tests in `bad_files`.

use std::io::{self, Read, Write};

use lzma_rust2::{XzOptions, XzWriter};

use verbstream_udp::capture::{Error, Reader};

use crate::support::{RAW, drain, gzip, ip, pcap, read};

type Compressor = fn(&[u8]) -> Vec<u8>;

const FORMATS: [Compressor; 4] = [gzip, lz4, xz, zstd];

fn lz4(bytes: &[u8]) -> Vec<u8> {
    let info = lz4_flex::frame::FrameInfo::new().content_checksum(true);
    let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(info, Vec::new());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn xz(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = XzWriter::new(Vec::new(), XzOptions::with_preset(0)).unwrap();
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zrip::compress(bytes, 1).unwrap()
}

fn plain() -> Vec<u8> {
    pcap(RAW, &[ip(9, b"one"), ip(9, b"two")])
}

/// A pipe that signals keep interrupting, and that gives one byte at a time.
struct Trickle<'a>(&'a [u8], bool);

impl Read for Trickle<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.1 ^= true;
        if self.1 {
            Err(io::ErrorKind::Interrupted.into())
        } else {
            (&mut self.0).take(1).read(into)
        }
    }
}

#[test]
fn streams_end_to_end_are_one_capture_however_they_are_read() {
    let plain = plain();
    let skippable = [0x50, 0x2a, 0x4d, 0x18, 1, 0, 0, 0, 7];
    let files = FORMATS.map(|pack| [&plain[..30], &[], &plain[30..]].map(pack).concat());
    for file in files.iter().chain([&[&skippable[..], &files[3], &skippable].concat()]) {
        read(file).is(&[b"one", b"two"], [0; 3]);
        drain(Reader::new(Trickle(file, false))).is(&[b"one", b"two"], [0; 3]);
    }
}

#[test]
fn a_cut_or_changed_file_never_ends_well() {
    for (format, mut file) in FORMATS.map(|pack| pack(&plain())).into_iter().enumerate() {
        for len in 1..file.len() {
            let outcome = read(&file[..len]);
            assert!(
                matches!(outcome.error, Some(Error::CutOff { .. })),
                "{format} {len} {outcome:?}"
            );
        }
        assert_eq!(read(&file[..file.len() - 1]).payloads.len(), 2, "{format}");
        *file.last_mut().unwrap() ^= 1;
        assert!(matches!(read(&file).error, Some(Error::Damaged { .. })), "{format}");
    }
}

#[test]
fn a_cut_zstd_file_gives_the_packets_of_its_whole_blocks() {
    let plain = plain();
    let raw_block = ((plain.len() as u32) << 3).to_le_bytes();
    let block = [&raw_block[..3], &plain].concat();
    let outcome = read(&[&[0x28, 0xb5, 0x2f, 0xfd, 0, 0x50], &block[..], &block[..40]].concat());
    assert_eq!(outcome.payloads, [b"one", b"two"]);
    assert!(matches!(outcome.error, Some(Error::CutOff { .. })));
}

#[test]
fn a_window_above_the_bound_is_refused_by_name() {
    let error = read(&[0x28, 0xb5, 0x2f, 0xfd, 0, 18 << 3, 1, 0, 0]).error.unwrap();
    assert!(error.to_string().contains("128 MiB"), "{error}");
}

#[test]
fn a_reader_may_cross_threads() {
    fn check<T: Send + Sync + Unpin>() {}
    check::<Reader<std::fs::File>>();
}
