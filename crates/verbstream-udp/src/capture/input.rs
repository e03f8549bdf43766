//! The bytes of a capture, decompressed if need be, with their offsets.

use std::io::{BufRead, BufReader, Read};

use super::Error;
use super::compression::{Decompressed, Fault};

/// What a pipe holds by default.
const READ_SIZE: usize = 64 << 10;
/// The most that is kept of one record: tcpdump's snapshot length, and four times any UDP packet.
const MAX_KEPT: usize = 256 << 10;

pub(super) struct Input<R> {
    stream: BufReader<Decompressed<R>>,
    pub(super) offset: u64,
    /// Where the current record starts.
    record: u64,
    pub(super) big_endian: bool,
    /// What the last [`keep`](Self::keep) read.
    pub(super) kept: Vec<u8>,
}

impl<R: Read> Input<R> {
    pub(super) fn new(source: R) -> Result<Self, Error> {
        let stream = Decompressed::new(source).map_err(|error| Error::Io { offset: 0, error })?;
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
        let error = match self.stream.fill_buf() {
            Ok(ready) => return Ok(!ready.is_empty()),
            Err(error) => error,
        };
        Err(match self.stream.get_mut().explain(&error) {
            Fault::Source(error) => Error::Io { offset: self.offset, error },
            Fault::CutOff => self.cut_off(),
            Fault::Corrupt(why) => self.damaged(why),
        })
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
