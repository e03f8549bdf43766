//! Why a capture cannot be read any further.

use std::io;

/// Why a capture cannot be read any further. In a compressed file, offsets count decompressed bytes.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is not one byte.
    #[error("the capture is empty; check that the program that writes it has run")]
    Empty,
    /// The first bytes are not those of a capture.
    #[error(
        "this is not a pcap or pcapng capture, plain or in gzip, lz4, xz or zstd: it starts with \
         \"{}\"; decompress it, or convert it with `editcap -F pcapng`",
        .0.escape_ascii()
    )]
    NotACapture([u8; 4]),
    /// Every frame has a link header of a type that cannot be parsed.
    #[error(
        "the capture has link type {0}, which cannot be decoded; capture on an Ethernet interface, \
         or on `any`"
    )]
    LinkType(u16),
    /// The file ends in the middle of something.
    #[error(
        "the capture is cut off at offset {end}, in the record that starts at offset {offset}; \
         the packets before it are whole, so copy the file again only if you need the rest"
    )]
    #[non_exhaustive]
    CutOff {
        /// Where the unfinished record starts.
        offset: u64,
        /// Where the file ends.
        end: u64,
    },
    /// The file breaks its format's rules.
    #[error(
        "the capture is damaged in the record at offset {offset}: {why}; copy it again in binary \
         mode, or mend it with `pcapfix`"
    )]
    #[non_exhaustive]
    Damaged {
        /// Where the record starts.
        offset: u64,
        /// What is wrong with it.
        why: &'static str,
    },
    /// Reading failed.
    #[error("cannot read the capture at offset {offset}: {error}; check the file and its disk")]
    #[non_exhaustive]
    Io {
        /// How far it was read.
        offset: u64,
        /// The system's error.
        error: io::Error,
    },
}
