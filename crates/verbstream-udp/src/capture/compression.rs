//! Decompresses a capture, in the format that its first bytes show.

use std::io::{self, BufRead, BufReader, Chain, Cursor, ErrorKind, Read};

use flate2::bufread::MultiGzDecoder;
use lzma_rust2::XzReader;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

/// The most history that a zstd or xz file may ask for. `zstd --ultra -22` and `xz -9` fit.
const MAX_WINDOW: u32 = 128 << 20;

/// Why no more bytes can be had.
pub(super) enum Fault {
    Source(io::Error),
    CutOff,
    Corrupt(&'static str),
}

/// The bytes that were looked at, and then the rest.
type Rewound<R> = Chain<Cursor<Vec<u8>>, R>;

/// The file's own bytes. It remembers how they stopped, which the decoders do not all pass on.
struct Source<R> {
    bytes: Rewound<R>,
    /// Some decoders' types demand `Read`. With this, the public reader's type need not.
    read: fn(&mut Rewound<R>, &mut [u8]) -> io::Result<usize>,
    error: Option<io::Error>,
    has_ended: bool,
}

impl<R> Read for Source<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            match (self.read)(&mut self.bytes, into) {
                Ok(len) => {
                    self.has_ended |= len == 0 && !into.is_empty();
                    return Ok(len);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(self.error.insert(error).kind().into()),
            }
        }
    }
}

enum Decoder<R> {
    Plain(Source<R>),
    Gzip(Box<MultiGzDecoder<BufReader<Source<R>>>>),
    Lz4(Box<lz4_flex::frame::FrameDecoder<BufReader<Source<R>>>>),
    Xz(Box<XzReader<BufReader<Source<R>>>>),
    Zstd(Box<Zstd<R>>),
}

/// The bytes of a file, plain or in gzip, lz4, xz or zstd, with any number of streams end to end.
pub(super) struct Decompressed<R>(Decoder<R>);

impl<R: Read> Decompressed<R> {
    pub(super) fn new(mut source: R) -> io::Result<Self> {
        let mut magic = Vec::new();
        source.by_ref().take(4).read_to_end(&mut magic)?;
        let bytes = Cursor::new(magic.clone()).chain(source);
        let source = Source { bytes, read: Read::read, error: None, has_ended: false };
        Ok(Self(match magic[..] {
            [0x1f, 0x8b, ..] => Decoder::Gzip(MultiGzDecoder::new(BufReader::new(source)).into()),
            [0x04, 0x22, 0x4d, 0x18] | [0x02, 0x21, 0x4c, 0x18] => {
                Decoder::Lz4(lz4_flex::frame::FrameDecoder::new(BufReader::new(source)).into())
            }
            [0xfd, b'7', b'z', b'X'] => {
                let kib = MAX_WINDOW >> 10;
                Decoder::Xz(XzReader::new_mem_limit(BufReader::new(source), true, kib).into())
            }
            // `pzstd` starts with a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
                Decoder::Zstd(Zstd::new(source).into())
            }
            _ => Decoder::Plain(source),
        }))
    }

    /// What `error`, which a read gave, means.
    pub(super) fn explain(&mut self, error: &io::Error) -> Fault {
        let (source, corrupt) = match &mut self.0 {
            Decoder::Plain(source) => (source, "it cannot be read"),
            Decoder::Gzip(gzip) => (gzip.get_mut().get_mut(), "its gzip data is corrupt"),
            Decoder::Lz4(lz4) => (lz4.get_mut().get_mut(), "its lz4 data is corrupt"),
            Decoder::Xz(xz) => (xz.inner_mut().get_mut(), "its xz data is corrupt"),
            Decoder::Zstd(zstd) => (zstd.source.get_mut(), "its zstd data is corrupt"),
        };
        match source.error.take() {
            Some(error) if error.kind() == ErrorKind::UnexpectedEof => Fault::CutOff,
            Some(error) => Fault::Source(error),
            None if source.has_ended => Fault::CutOff,
            None if error.kind() == ErrorKind::OutOfMemory => Fault::Corrupt(
                "its compression needs a window above 128 MiB (if that is intended, decompress it \
                 into a pipe)",
            ),
            None => Fault::Corrupt(corrupt),
        }
    }
}

impl<R: Read> Read for Decompressed<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        match &mut self.0 {
            Decoder::Plain(plain) => plain.read(into),
            Decoder::Gzip(gzip) => gzip.read(into),
            Decoder::Lz4(lz4) => loop {
                // The decoder gives 0 at the end of each frame.
                match lz4.read(into)? {
                    0 if !lz4.get_ref().get_ref().has_ended => {}
                    len => return Ok(len),
                }
            },
            Decoder::Xz(xz) => xz.read(into),
            Decoder::Zstd(zstd) => zstd.read(into),
        }
    }
}

/// Joins zstd's frames, and verifies their checksums, which the decoder leaves to its caller.
struct Zstd<R> {
    source: BufReader<Source<R>>,
    frame: FrameDecoder,
    is_cut_off: bool,
}

impl<R: Read> Zstd<R> {
    fn new(source: Source<R>) -> Self {
        let mut frame = FrameDecoder::new();
        frame.set_max_window_size(MAX_WINDOW.into());
        Self { source: BufReader::new(source), frame, is_cut_off: false }
    }

    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if !self.frame.is_finished() {
                self.decode_block()?;
                continue;
            }
            let stated = self.frame.get_checksum_from_data();
            if self.is_cut_off
                || (stated.is_some() && stated != self.frame.get_calculated_checksum())
            {
                return Err(ErrorKind::InvalidData.into());
            }
            if self.source.fill_buf()?.is_empty() {
                return Ok(0);
            }
            self.start_frame()?;
        }
        self.frame.read(into)
    }

    fn start_frame(&mut self) -> io::Result<()> {
        match self.frame.reset(&mut self.source) {
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => {
                let mut skipped = self.source.by_ref().take(length.into());
                io::copy(&mut skipped, &mut io::sink())?;
                self.is_cut_off = skipped.limit() > 0;
                Ok(())
            }
            Err(FrameDecoderError::WindowSizeTooBig { .. }) => Err(ErrorKind::OutOfMemory.into()),
            started => started.map_err(io::Error::other),
        }
    }

    fn decode_block(&mut self) -> io::Result<()> {
        /// An empty last block, and room for a checksum.
        const END_OF_FRAME: [u8; 7] = [1, 0, 0, 0, 0, 0, 0];
        let one = || BlockDecodingStrategy::UptoBlocks(1);
        let mut decoded = self.frame.decode_blocks(&mut self.source, one());
        // The decoder keeps a window of sound bytes back until its frame ends.
        if decoded.is_err() && self.source.get_ref().has_ended {
            self.is_cut_off = true;
            decoded = self.frame.decode_blocks(&END_OF_FRAME[..], one());
        }
        decoded.map(drop).map_err(io::Error::other)
    }
}
