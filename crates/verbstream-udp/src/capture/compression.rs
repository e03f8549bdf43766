//! Decompresses a capture, in the format that its first bytes show.

use std::io::{self, BufReader, Chain, Cursor, ErrorKind, Read};
use std::sync::{Arc, Mutex, PoisonError};

use flate2::read::MultiGzDecoder;
use lzma_rust2::XzReader;
use zrip::DecompressError;

/// The most history that an xz file may ask for, as for zstd. `xz -9` and `zstd --ultra -22` fit.
const MAX_WINDOW_KIB: u32 = 128 << 10;

/// Why no more bytes can be had.
pub(super) enum Fault {
    Source(io::Error),
    CutOff,
    Corrupt(&'static str),
}

/// The bytes that were looked at, and then the rest.
type Rewound<R> = Chain<Cursor<Vec<u8>>, R>;
/// How the file's own bytes stopped, which the decoders do not all pass on.
type Stop = Arc<Mutex<Option<io::Result<()>>>>;

struct Source<R> {
    bytes: Rewound<R>,
    /// Some decoders' types demand `Read`. With this, the public reader's type need not.
    read: fn(&mut Rewound<R>, &mut [u8]) -> io::Result<usize>,
    stop: Stop,
}

fn replace(stop: &Stop, with: Option<io::Result<()>>) -> Option<io::Result<()>> {
    std::mem::replace(&mut stop.lock().unwrap_or_else(PoisonError::into_inner), with)
}

impl<R> Read for Source<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            let (stop, outcome) = match (self.read)(&mut self.bytes, into) {
                Ok(0) if !into.is_empty() => (Ok(()), Ok(0)),
                Ok(len) => return Ok(len),
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => {
                    let kind = error.kind();
                    (Err(error), Err(kind.into()))
                }
            };
            replace(&self.stop, Some(stop));
            return outcome;
        }
    }
}

enum Decoder<R> {
    Plain(Source<R>),
    Gzip(Box<MultiGzDecoder<Source<R>>>),
    Lz4(Box<lz4_flex::frame::FrameDecoder<BufReader<Source<R>>>>),
    Xz(Box<XzReader<BufReader<Source<R>>>>),
    Zstd(zrip::FrameDecoder<BufReader<Source<R>>>),
}

/// The bytes of a file, plain or in gzip, lz4, xz or zstd, with any number of streams end to end.
pub(super) struct Decompressed<R> {
    decoder: Decoder<R>,
    stop: Stop,
}

impl<R: Read> Decompressed<R> {
    pub(super) fn new(mut source: R) -> io::Result<Self> {
        let (mut magic, stop) = (Vec::new(), Stop::default());
        source.by_ref().take(4).read_to_end(&mut magic)?;
        let bytes = Cursor::new(magic.clone()).chain(source);
        let source = Source { bytes, read: Read::read, stop: stop.clone() };
        let decoder = match magic[..] {
            [0x1f, 0x8b, ..] => Decoder::Gzip(MultiGzDecoder::new(source).into()),
            [0x04, 0x22, 0x4d, 0x18] | [0x02, 0x21, 0x4c, 0x18] => {
                Decoder::Lz4(lz4_flex::frame::FrameDecoder::new(BufReader::new(source)).into())
            }
            [0xfd, b'7', b'z', b'X'] => Decoder::Xz(
                XzReader::new_mem_limit(BufReader::new(source), true, MAX_WINDOW_KIB).into(),
            ),
            // `pzstd` starts with a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
                Decoder::Zstd(zrip::FrameDecoder::new(BufReader::new(source)))
            }
            _ => Decoder::Plain(source),
        };
        Ok(Self { decoder, stop })
    }

    /// What `error`, which a read gave, means.
    pub(super) fn explain(&mut self, error: &io::Error) -> Fault {
        let zstd = error.get_ref().and_then(|error| error.downcast_ref());
        let is_too_wide = error.kind() == ErrorKind::OutOfMemory
            || matches!(zstd, Some(DecompressError::WindowTooLarge { .. }));
        match replace(&self.stop, None) {
            Some(Err(error)) if error.kind() != ErrorKind::UnexpectedEof => Fault::Source(error),
            Some(_) => Fault::CutOff,
            None => Fault::Corrupt(match self.decoder {
                _ if is_too_wide => {
                    "its compression needs a window above 128 MiB (if that is intended, decompress it into a pipe)"
                }
                Decoder::Plain(_) => "it cannot be read",
                Decoder::Gzip(_) => "its gzip data is corrupt",
                Decoder::Lz4(_) => "its lz4 data is corrupt",
                Decoder::Xz(_) => "its xz data is corrupt",
                Decoder::Zstd(_) => "its zstd data is corrupt",
            }),
        }
    }
}

impl<R: Read> Read for Decompressed<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        match &mut self.decoder {
            Decoder::Plain(plain) => plain.read(into),
            Decoder::Gzip(gzip) => gzip.read(into),
            Decoder::Lz4(lz4) => loop {
                // The decoder gives 0 at the end of each frame.
                match lz4.read(into)? {
                    0 if self.stop.lock().is_ok_and(|stop| stop.is_none()) => {}
                    len => return Ok(len),
                }
            },
            Decoder::Xz(xz) => xz.read(into),
            Decoder::Zstd(zstd) => zstd.read(into),
        }
    }
}
