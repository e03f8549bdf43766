//! The bytes of a capture, decompressed if need be, with their offsets.

use std::io::{self, BufRead, BufReader, Chain, Cursor, Read};

use flate2::read::MultiGzDecoder;

use super::Error;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// What a pipe holds by default.
const READ_SIZE: usize = 64 << 10;
/// The most that is kept of one record: tcpdump's snapshot length, and four times any UDP packet.
const MAX_KEPT: usize = 256 << 10;

/// The bytes that were looked at, and then the rest.
type Whole<R> = Chain<Cursor<Vec<u8>>, R>;

enum Stream<R> {
    Plain(Whole<R>),
    Gzip(Box<MultiGzDecoder<Whole<R>>>),
}

impl<R: Read> Read for Stream<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Plain(plain) => plain.read(into),
            Self::Gzip(gzip) => gzip.read(into),
        }
    }
}

pub(super) struct Input<R> {
    stream: BufReader<Stream<R>>,
    pub(super) offset: u64,
    /// Where the current record starts.
    record: u64,
    pub(super) big_endian: bool,
    /// What the last [`keep`](Self::keep) read.
    pub(super) kept: Vec<u8>,
}

impl<R: Read> Input<R> {
    pub(super) fn new(mut source: R) -> Result<Self, Error> {
        let mut start = Vec::new();
        let looked = source.by_ref().take(GZIP_MAGIC.len() as u64).read_to_end(&mut start);
        looked.map_err(|error| Error::Io { offset: 0, error })?;
        let is_gzip = start == GZIP_MAGIC;
        let whole = Cursor::new(start).chain(source);
        let stream = match is_gzip {
            true => Stream::Gzip(Box::new(MultiGzDecoder::new(whole))),
            false => Stream::Plain(whole),
        };
        let stream = BufReader::with_capacity(READ_SIZE, stream);
        Ok(Self { stream, offset: 0, record: 0, big_endian: false, kept: Vec::new() })
    }

    /// Starts a record. Returns false at the end of the file.
    pub(super) fn start_record(&mut self) -> Result<bool, Error> {
        self.record = self.offset;
        self.has_more()
    }

    #[inline]
    fn has_more(&mut self) -> Result<bool, Error> {
        use io::ErrorKind::{Interrupted, InvalidData, InvalidInput, UnexpectedEof};
        loop {
            let error = match self.stream.fill_buf() {
                Ok(ready) => return Ok(!ready.is_empty()),
                Err(error) => error,
            };
            return Err(match (error.kind(), self.stream.get_ref()) {
                (Interrupted, _) => continue,
                (UnexpectedEof, _) => self.cut_off(),
                (InvalidData | InvalidInput, Stream::Gzip(_)) => {
                    self.damaged("its gzip data is corrupt")
                }
                _ => Error::Io { offset: self.offset, error },
            });
        }
    }

    /// Shows the next `len` bytes to `visit`, in pieces.
    #[inline]
    fn pass(&mut self, mut len: usize, mut visit: impl FnMut(&[u8])) -> Result<(), Error> {
        while len > 0 {
            if !self.has_more()? {
                return Err(self.cut_off());
            }
            let step = len.min(self.stream.buffer().len());
            visit(&self.stream.buffer()[..step]);
            self.stream.consume(step);
            self.offset += step as u64;
            len -= step;
        }
        Ok(())
    }

    pub(super) fn skip(&mut self, len: usize) -> Result<(), Error> {
        self.pass(len, |_| {})
    }

    /// Reads `len` bytes, and keeps up to [`MAX_KEPT`] of them.
    pub(super) fn keep(&mut self, len: usize) -> Result<(), Error> {
        let mut kept = std::mem::take(&mut self.kept);
        kept.clear();
        self.pass(len.min(MAX_KEPT), |piece| kept.extend_from_slice(piece))?;
        self.kept = kept;
        self.skip(len.saturating_sub(MAX_KEPT))
    }

    #[inline]
    pub(super) fn bytes<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        if let Some(&bytes) = self.stream.buffer().first_chunk() {
            self.stream.consume(N);
            self.offset += N as u64;
            return Ok(bytes);
        }
        let (mut bytes, mut filled) = ([0; N], 0);
        self.pass(N, |piece| {
            bytes[filled..][..piece.len()].copy_from_slice(piece);
            filled += piece.len();
        })?;
        Ok(bytes)
    }

    /// The bytes of a number in the file's order, least significant first.
    #[inline]
    pub(super) fn number<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        let mut bytes = self.bytes()?;
        if self.big_endian {
            bytes.reverse();
        }
        Ok(bytes)
    }

    pub(super) fn u16(&mut self) -> Result<u16, Error> {
        self.number().map(u16::from_le_bytes)
    }

    #[inline]
    pub(super) fn u32(&mut self) -> Result<u32, Error> {
        self.number().map(u32::from_le_bytes)
    }

    fn cut_off(&self) -> Error {
        Error::CutOff { offset: self.record, end: self.offset }
    }

    pub(super) fn damaged(&self, why: &'static str) -> Error {
        Error::Damaged { offset: self.record, why }
    }
}
