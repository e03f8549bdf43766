//! The handle: exposing, registering, and the operations.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::device::RemoteDevice;
use super::volatile::Volatile;
use super::work::{Outcome, Work};
use super::{Access, Buffer, BufferPool, Descriptor, Exposure, Region};
use crate::{Error, ErrorKind, Result};

/// Bounds the list of free buffers, which is built on the caller's thread.
const MAX_BUFFERS: usize = 1 << 16;

/// The remote memory of one connection, from [`SendQueue::remote_memory`](crate::SendQueue::remote_memory).
///
/// Like a clone of that queue, it keeps the sending direction open until it is dropped or
/// [shut down](crate::SendQueue::shutdown).
///
/// Up to 32 operations are under way at once (16 on iWARP), and more wait in turn. They start in the
/// order in which they are first polled. Await a read or an atomic before changing the bytes that it
/// covers.
///
/// # Cancel safety
///
/// If an operation is cancelled, any part of it may still be carried out. Its buffer goes back to
/// its pool once the device has finished with it, as it does after an error.
///
/// # Errors
///
/// [`RemoteAccess`](ErrorKind::RemoteAccess) if the peer's device refuses an operation, as it does
/// for a revoked region or another connection's. That ends the connection, and every later call
/// gives the same error, as after any other fault. iWARP does not say why a connection ended, so
/// there a peer that dies just as an operation starts can look the same.
///
/// These fail only their own call: [`RemoteAccess`](ErrorKind::RemoteAccess) for a range or a right
/// that the descriptor rules out, [`Unsupported`](ErrorKind::Unsupported) for what the device lacks,
/// [`LockedMemory`](ErrorKind::LockedMemory) for a registration above the process's limit, and
/// [`InvalidInput`](ErrorKind::InvalidInput) for a size out of range or another connection's buffer.
#[derive(Clone)]
pub struct RemoteMemory {
    pub(crate) device: Arc<dyn RemoteDevice>,
    _keeps_open: Arc<dyn Any + Send + Sync>,
}

impl RemoteMemory {
    pub(crate) fn new(device: Arc<dyn RemoteDevice>, queue: impl Any + Send + Sync) -> Self {
        Self { device, _keeps_open: Arc::new(queue) }
    }

    /// Gives this connection's peer, and no other, `access` to `region`. The region is locked in
    /// memory meanwhile; that takes time in proportion to its size, on a blocking thread.
    ///
    /// If it is cancelled or fails, the region is dropped.
    pub async fn expose(&self, region: Region, access: Access) -> Result<Exposure> {
        Exposure::new(self.device.clone(), region, access).await
    }

    /// Registers `count` buffers, from 1 to 65,536, of `size` bytes each, at least 1. They are
    /// locked in memory, on a blocking thread.
    ///
    /// If cancelled, nothing stays registered.
    pub async fn pool(&self, count: usize, size: usize) -> Result<BufferPool> {
        check_buffers(count, size)?;
        self.cut_into_buffers(Region::new(count.saturating_mul(size))?, size).await
    }

    /// Registers `region`, and cuts it into at most 65,536 buffers of `size` bytes, in order. The
    /// last may be shorter. It stays registered until all are dropped, or the connection ends.
    ///
    /// If it is cancelled or fails, the region is dropped.
    pub async fn register(&self, region: Region, size: usize) -> Result<Vec<Buffer>> {
        check_buffers(region.len().div_ceil(size.max(1)), size)?;
        let pool = self.cut_into_buffers(region, size).await?;
        Ok(std::iter::from_fn(|| pool.try_acquire()).collect())
    }

    /// Fills `buffer` from the peer's region, starting at `offset`, and gives it back. An empty read
    /// is only checked: nothing is sent.
    pub async fn read(&self, from: Descriptor, offset: u64, buffer: Buffer) -> Result<Buffer> {
        // Posting it could end the connection: Soft-iWARP fails an empty read while it is sending.
        if buffer.is_empty() {
            return self.check_read(from, offset, buffer);
        }
        if self.device.reads_need_landing() {
            let buffer = self.check_read(from, offset, buffer)?;
            return Box::pin(self.read_by_landing(from, offset, buffer)).await;
        }
        self.transfer(Work::Read(buffer), from, offset).await
    }

    /// Writes `buffer` to the peer's region, starting at `offset`, and gives it back once the bytes
    /// are in place. The peer is not told.
    pub async fn write(&self, to: Descriptor, offset: u64, buffer: Buffer) -> Result<Buffer> {
        self.transfer(Work::Write(buffer, None), to, offset).await
    }

    /// Like [`write`](Self::write), and once the bytes are in place the peer receives an empty
    /// message with this [`immediate`](crate::Message::immediate), after those sent before.
    ///
    /// It takes a slot of the peer's receive window. So it waits for a peer that does not receive,
    /// and later operations wait behind it.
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
        self.transfer(Work::Write(buffer, Some(immediate)), to, offset).await
    }

    /// Replaces the `u64` at `offset` with `new` if it is `expected`, and gives its old value.
    ///
    /// It is atomic among the operations of the peer's device, but not with the peer's own copies.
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
        Ok(self.perform(Work::CompareAndSwap { expected, new }, at, offset).await?.1)
    }

    /// Adds to the `u64` at `offset`, wrapping, and gives its old value. It has the terms of
    /// [`compare_and_swap`](Self::compare_and_swap).
    pub async fn fetch_add(&self, at: Descriptor, offset: u64, addend: u64) -> Result<u64> {
        Ok(self.perform(Work::FetchAdd(addend), at, offset).await?.1)
    }

    async fn cut_into_buffers(&self, region: Region, size: usize) -> Result<BufferPool> {
        Ok(BufferPool::new(self.device.register(region.into_memory()).await?, size))
    }

    /// Queues `work` at its first poll, which alone sets the order, and waits for the device. If
    /// cancelled, what is not yet posted never is.
    async fn perform(&self, work: Work, target: Descriptor, offset: u64) -> Outcome {
        let (id, outcome) = self.device.submit(work, target, offset)?;
        let withdrawal = Withdrawal { device: &*self.device, id };
        let outcome = outcome.await;
        std::mem::forget(withdrawal);
        outcome.unwrap_or_else(|_| Err(self.device.fault()))
    }

    async fn transfer(&self, work: Work, target: Descriptor, offset: u64) -> Result<Buffer> {
        let (work, _) = self.perform(work, target, offset).await?;
        Ok(work.into_buffer().expect("the same work comes back"))
    }

    fn check_read(&self, from: Descriptor, offset: u64, buffer: Buffer) -> Result<Buffer> {
        let work = Work::Read(buffer);
        self.device.check(&work, from, offset)?;
        Ok(work.into_buffer().expect("a read has one"))
    }

    /// The peer may write to the memory that such a read fills, so it is not the user's buffer.
    async fn read_by_landing(
        &self,
        from: Descriptor,
        offset: u64,
        mut buffer: Buffer,
    ) -> Result<Buffer> {
        let size = buffer.len();
        let landing = Volatile(Region::new(size)?.into_memory());
        let registration = self.device.register_landing(landing.0.clone()).await?;
        let sink = BufferPool::new(registration, size).acquire().await;
        self.transfer(Work::Read(sink), from, offset).await?;
        landing.read(0, &mut buffer)?;
        Ok(buffer)
    }
}

/// Withdraws an operation whose future is dropped.
struct Withdrawal<'a> {
    device: &'a dyn RemoteDevice,
    id: u64,
}

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        self.device.withdraw(self.id);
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
