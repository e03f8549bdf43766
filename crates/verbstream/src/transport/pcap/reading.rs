//! The thread that reads a capture.

use std::cell::RefCell;
use std::os::fd::AsFd;

use tokio::sync::oneshot;
use verbstream_udp::capture::{self, Packet, Protocol, Reader};

use super::chunks::{ChunkQueue, PayloadChunk};
use super::file::{self, Interruptible};
use crate::{Config, Drops, Error, ErrorKind, Result};

/// What was read, and not yet shown to the queue.
struct Staging<'a> {
    chunks: &'a ChunkQueue,
    chunk: Option<PayloadChunk>,
    drops: Drops,
    skipped: Vec<(Protocol, u64)>,
}

impl Staging<'_> {
    /// Waits for room. `None` if the queue is gone.
    fn push(&mut self, packet: &Packet<'_>) -> Option<()> {
        if self.chunk.as_ref().is_some_and(|chunk| !chunk.has_room_for(packet)) {
            self.publish(None);
        }
        if self.chunk.is_none() {
            self.chunk = self.chunks.take_free();
        }
        self.chunk.as_mut().map(|chunk| chunk.push(packet))
    }

    fn count(&mut self, drops: capture::Drops, skipped: &[(Protocol, u64)]) {
        skipped.clone_into(&mut self.skipped);
        self.drops.undecoded = drops.undecoded;
        self.drops.truncated = drops.truncated;
        self.drops.malformed = drops.malformed;
        self.drops.fragment = drops.fragment;
    }

    fn publish(&mut self, outcome: Option<Result<()>>) {
        let mut state = self.chunks.lock();
        state.filled.extend(self.chunk.take());
        state.drops = self.drops;
        state.skipped.clone_from(&self.skipped);
        state.outcome = outcome;
        drop(state);
        self.chunks.signal.notify();
    }
}

/// Tells `opened` once a regular file's header is read, or any other file is open: a pipe's writer
/// may be started only after that.
pub(super) fn run(
    chunks: &ChunkQueue,
    config: &Config,
    path: &str,
    opened: oneshot::Sender<Result<()>>,
) {
    let staging =
        RefCell::new(Staging { chunks, chunk: None, drops: Drops::default(), skipped: Vec::new() });
    let mut opened = Some(opened);
    let outcome = read(&staging, config, path, || {
        opened.take().map(|opened| opened.send(Ok(())));
    });
    let outcome = outcome.map_err(|error| error.at(&chunks.addr));
    tracing::debug!(?outcome, "stopped reading the capture");
    match opened {
        Some(opened) => drop(opened.send(outcome)),
        None => staging.borrow_mut().publish(Some(outcome.map_err(Error::into_fatal))),
    }
}

fn read(
    staging: &RefCell<Staging<'_>>,
    config: &Config,
    path: &str,
    mut opened: impl FnMut(),
) -> Result<()> {
    let (file, is_regular) = file::open(path)?;
    if !is_regular {
        opened();
    }
    let chunks = staging.borrow().chunks;
    let before_waiting = || staging.borrow_mut().publish(None);
    let file = Interruptible { file, closed: chunks.closed.as_fd(), before_waiting };
    let mut reader = Reader::new(file).map_err(failure)?;
    if let Some(ports) = &config.port_filter {
        reader = reader.port_filter(ports.iter().copied());
    }
    opened();
    loop {
        let next = reader.next_packet();
        let mut staging = staging.borrow_mut();
        let more = next.map(|packet| match packet? {
            packet if packet.payload.len() <= config.receive_limit() => staging.push(&packet),
            _ => {
                staging.drops.too_long += 1;
                Some(())
            }
        });
        staging.count(reader.drops(), reader.skipped());
        if more.map_err(failure)?.is_none() {
            return Ok(());
        }
    }
}

fn failure(error: capture::Error) -> Error {
    let kind = match error {
        capture::Error::CutOff { .. } => ErrorKind::CutOff,
        capture::Error::LinkType(_) => ErrorKind::Unsupported,
        capture::Error::Io { .. } => ErrorKind::Io,
        _ => ErrorKind::BadCapture,
    };
    Error::new(kind, error)
}
