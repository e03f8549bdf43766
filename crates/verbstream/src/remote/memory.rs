//! The handle: exposing, registering, and the operations.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use tokio::runtime::Handle;
use verbstream_pages::Memory;

use super::device::RemoteDevice;
use super::operations::{MessageQueue, Operations};
use super::work::Verb;
use super::{
    Access, Buffer, BufferPool, Descriptor, Exposure, Region, SharedExposure, SharedRegion, Span,
};
use crate::{Error, ErrorKind, Result};

/// Bounds the list of free buffers, which is built on the caller's thread.
const MAX_BUFFERS: usize = 1 << 16;

/// The remote memory of one connection, from [`SendQueue::remote_memory`](crate::SendQueue::remote_memory).
///
/// Like a clone of that queue, it keeps the sending direction open until it is dropped or
/// [shut down](crate::SendQueue::shutdown).
///
/// Up to 32 requests are under way at once (16 on iWARP), and more wait in turn. Operations start in the
/// order in which they are first polled, unless one has over 2,048 spans, whose checks take several polls. Await
/// an operation before another changes the bytes that it covers.
///
/// # Cancel safety
///
/// If an operation is cancelled, any part of it may still be carried out. Its buffer goes back to
/// its pool once the device has finished with it, as it does after an error.
///
/// # Errors
///
/// [`RemoteAccess`](ErrorKind::RemoteAccess) if the peer refuses an operation, as it does
/// for a revoked region or another connection's. That ends the connection, and every later call
/// gives the same error, as after any other fault. iWARP does not say why a connection ended, so
/// there a peer that dies just as an operation starts can look the same.
///
/// These fail only their own call: [`RemoteAccess`](ErrorKind::RemoteAccess) for a range or a right
/// that the descriptor rules out, [`Unsupported`](ErrorKind::Unsupported) for what the device lacks,
/// [`LockedMemory`](ErrorKind::LockedMemory) for a registration above the process's limit, and
/// [`InvalidInput`](ErrorKind::InvalidInput) for a size out of range or another connection's buffer.
#[derive(Clone)]
pub struct RemoteMemory(pub(crate) Arc<Operations>);

impl RemoteMemory {
    pub(crate) fn new(
        device: Arc<dyn RemoteDevice>,
        queue: Arc<dyn MessageQueue>,
        runtime: Handle,
    ) -> Self {
        Self(Arc::new(Operations::new(device, queue, runtime)))
    }

    /// Gives this connection's peer, and no other, `access` to `region`. Over `rdma://` the region is
    /// locked in memory meanwhile; that takes time in proportion to its size, on a blocking thread.
    ///
    /// If it is cancelled or fails, the region is dropped.
    pub async fn expose(&self, region: Region, access: Access) -> Result<Exposure> {
        Exposure::new(&*self.0.device, region, access).await
    }

    /// Gives this connection's peer, and no other, `access` to that `range` of `region`.
    ///
    /// Over `rdma://` the first call locks the region, on a blocking thread, and the other peers of a fan-in queue
    /// share that registration.
    ///
    /// # Errors
    ///
    /// Also [`InvalidInput`](ErrorKind::InvalidInput) for a range that is empty or not inside the region, and for
    /// any right but [`Access::READ`] to a read-only one.
    pub async fn expose_shared(
        &self,
        region: &SharedRegion,
        range: Range<usize>,
        access: Access,
    ) -> Result<SharedExposure> {
        SharedExposure::new(&*self.0.device, region.part(range, access)?).await
    }

    /// Registers `count` buffers, from 1 to 65,536, of `size` bytes each, at least 1. Over
    /// `rdma://` they are locked in memory, on a blocking thread.
    ///
    /// If cancelled, nothing stays registered.
    pub async fn pool(&self, count: usize, size: usize) -> Result<BufferPool> {
        check_buffers(count, size)?;
        let memory = Memory::new(count.saturating_mul(size)).map_err(Error::mapping)?;
        Ok(BufferPool::new(self.0.device.register(Arc::new(memory), false).await?, size))
    }

    /// Registers `region`, and cuts it into at most 65,536 buffers of `size` bytes, in order. The
    /// last may be shorter. It stays registered until all are dropped, or the connection ends.
    ///
    /// If it is cancelled or fails, the region is dropped.
    pub async fn register(&self, region: Region, size: usize) -> Result<Vec<Buffer>> {
        check_buffers(region.len().div_ceil(size.max(1)), size)?;
        let pool = BufferPool::new(self.0.device.register(region.0, false).await?, size);
        Ok(std::iter::from_fn(|| pool.try_acquire()).collect())
    }

    /// Fills `buffer` from the peer's region, starting at `offset`, and gives it back. An empty read
    /// is only checked: nothing is sent.
    pub async fn read(&self, from: Descriptor, offset: u64, buffer: Buffer) -> Result<Buffer> {
        self.read_spans(from, &[Span::new(offset, 0, buffer.len())], buffer).await
    }

    /// Reads each of `spans` into its place in `buffer`, and gives that back. All are checked before one moves,
    /// against the descriptor and the buffer's length. They move in order, and neighbours as one.
    pub async fn read_spans(
        &self,
        from: Descriptor,
        spans: &[Span],
        buffer: Buffer,
    ) -> Result<Buffer> {
        self.0.transfer(Verb::Read, from, spans, buffer).await
    }

    /// The mirror of [`read_spans`](Self::read_spans). Once it has returned, a message that is sent finds the
    /// bytes there.
    pub async fn write_spans(
        &self,
        to: Descriptor,
        spans: &[Span],
        buffer: Buffer,
    ) -> Result<Buffer> {
        self.0.transfer(Verb::Write(None), to, spans, buffer).await
    }

    /// Writes `buffer` to the peer's region, starting at `offset`, and gives it back once the bytes
    /// are in place. The peer is not told.
    pub async fn write(&self, to: Descriptor, offset: u64, buffer: Buffer) -> Result<Buffer> {
        self.write_spans(to, &[Span::new(offset, 0, buffer.len())], buffer).await
    }

    /// Like [`write`](Self::write), and once the bytes are in place the peer receives an empty
    /// message with this [`immediate`](crate::Message::immediate), after those sent before.
    ///
    /// It takes room in the peer's receive window, so it waits for a peer that does not receive. Over
    /// `rdma://` later operations then wait behind it.
    ///
    /// # Errors
    ///
    /// Also those of [`SendQueue::send`](crate::SendQueue::send) after a shutdown, or once the peer's receiver is dropped.
    pub async fn write_with_immediate(
        &self,
        to: Descriptor,
        offset: u64,
        buffer: Buffer,
        immediate: u32,
    ) -> Result<Buffer> {
        self.0.write_with_immediate(to, Span::new(offset, 0, buffer.len()), buffer, immediate).await
    }

    /// Replaces the `u64` at `offset` with `new` if it is `expected`, and gives its old value.
    ///
    /// It is atomic among the operations that reach the peer through one device, or over `shm://` and `tcp://`,
    /// but not between those two kinds, nor with the peer's own copies.
    ///
    /// # Errors
    ///
    /// Also [`InvalidInput`](ErrorKind::InvalidInput) unless the word's address is a multiple of 8.
    pub async fn compare_and_swap(
        &self,
        at: Descriptor,
        offset: u64,
        expected: u64,
        new: u64,
    ) -> Result<u64> {
        self.0.atomic(Verb::CompareAndSwap { expected, new }, at, offset).await
    }

    /// Adds to the `u64` at `offset`, wrapping, and gives its old value. It has the terms of
    /// [`compare_and_swap`](Self::compare_and_swap).
    pub async fn fetch_add(&self, at: Descriptor, offset: u64, addend: u64) -> Result<u64> {
        self.0.atomic(Verb::FetchAdd(addend), at, offset).await
    }
}

fn check_buffers(count: usize, size: usize) -> Result<()> {
    if size == 0 || !(1..=MAX_BUFFERS).contains(&count) {
        let text = format!(
            "cannot make {count} buffers of {size} bytes; ask for 1 to {MAX_BUFFERS}, of at least 1 byte"
        );
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    Ok(())
}

impl fmt::Debug for RemoteMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteMemory").finish_non_exhaustive()
    }
}
