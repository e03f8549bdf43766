//! Completion queues, and the room that queue pairs reserve in them.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::completion_channel::OwnedChannel;
use crate::key::Key;
use crate::sys::{self, Handle};
use crate::{CompletionChannel, Device, DeviceEvents, Error, ErrorKind, Result, WorkCompletion};

/// Where a device reports finished work.
///
/// An overrun would lose completions in silence, so each queue pair reserves room for all that it
/// can have outstanding, and is refused if there is none. The room of a destroyed queue pair is free
/// again once a poll has emptied the queue, as its completions may linger until then.
#[derive(Debug)]
pub struct CompletionQueue(Arc<OwnedQueue>);

#[derive(Debug)]
struct OwnedQueue {
    handle: Handle<sys::ibv_cq>,
    key: Key,
    depth: u32,
    unreserved: AtomicU32,
    /// The room of destroyed queue pairs, which may still hold their completions.
    abandoned: AtomicU32,
    channel: Option<Arc<OwnedChannel>>,
    device: Device,
}

impl CompletionQueue {
    /// Creates a queue that can only be polled, with room for `depth` entries: from 1 to the
    /// device's [limit](crate::DeviceLimits).
    pub fn new(device: &Device, depth: u32) -> Result<Self> {
        Self::create(device, None, depth)
    }

    /// Like [`new`](Self::new), but the queue can also be [armed](Self::arm) to signal `channel`.
    pub fn with_channel(channel: &CompletionChannel, depth: u32) -> Result<Self> {
        Self::create(&channel.0.device, Some(Arc::clone(&channel.0)), depth)
    }

    fn create(device: &Device, channel: Option<Arc<OwnedChannel>>, depth: u32) -> Result<Self> {
        let limit = device.limits()?.max_completion_queue_depth;
        if !(1..=limit).contains(&depth) {
            return Err(Error::invalid(format!(
                "{} cannot make a completion queue of {depth} entries; ask for 1 to {limit}",
                device.name()
            )));
        }
        let key = Key::unique();
        let raw_channel =
            channel.as_ref().map_or(ptr::null_mut(), |channel| channel.handle.as_ptr());
        let (create, vector) = (device.verbs().ibv_create_cq, next_vector(device));
        // SAFETY: the context is open, and the channel, if any, is alive and on that context.
        let created = unsafe {
            create(device.as_ptr(), depth as c_int, key.to_context(), raw_channel, vector)
        };
        let handle = Handle::created(created).map_err(|errno| {
            Error::pinning(format_args!("create a completion queue of {depth} entries"), errno)
        })?;
        Ok(Self(Arc::new(OwnedQueue {
            handle,
            key,
            depth,
            unreserved: AtomicU32::new(depth),
            abandoned: AtomicU32::new(0),
            channel,
            device: device.clone(),
        })))
    }

    /// Moves waiting completions to the front of `completions`, oldest first, and says how many.
    /// Only a count below the slice's length shows that the queue was emptied.
    ///
    /// This allocates nothing and takes no lock, beyond any that the device's driver has.
    #[inline]
    pub fn poll(&self, completions: &mut [WorkCompletion]) -> Result<usize> {
        let room = c_int::try_from(completions.len()).unwrap_or(c_int::MAX);
        // Acquire pairs with the release in `Reservation::drop`: those queue pairs are destroyed, so
        // the poll below comes after their last completions.
        let abandoned = self.0.abandoned.load(Ordering::Acquire);
        // SAFETY: the queue is alive, and `WorkCompletion` is a transparent `ibv_wc`.
        let polled =
            unsafe { sys::ibv_poll_cq(self.as_ptr(), room, completions.as_mut_ptr().cast()) };
        if abandoned != 0 && (0..room).contains(&polled) {
            self.0.recover(abandoned);
        }
        // The negative value is the provider's own code, not an errno.
        usize::try_from(polled).map_err(|_| Error::os("poll a completion queue", libc::EIO))
    }

    /// Asks for one event on the channel when the next completion is added.
    ///
    /// Completions that are already waiting raise none. So arm, poll once more, and sleep only if
    /// that finds nothing. Arming can be a system call; do it only when about to sleep.
    pub fn arm(&self) -> Result<()> {
        if self.0.channel.is_none() {
            return Err(Error::invalid(
                "cannot arm a completion queue that has no channel; make it with `with_channel`",
            ));
        }
        // Never solicited-only: drivers disagree about which completions count.
        // SAFETY: the queue is alive.
        match unsafe { sys::ibv_req_notify_cq(self.as_ptr(), 0) } {
            0 => Ok(()),
            errno => Err(Error::os("arm a completion queue", errno)),
        }
    }

    /// Whether this queue's events go to `channel`.
    pub fn signals(&self, channel: &CompletionChannel) -> bool {
        self.0.channel.as_ref().is_some_and(|ours| Arc::ptr_eq(ours, &channel.0))
    }

    /// The number of entries that was asked for.
    pub fn depth(&self) -> u32 {
        self.0.depth
    }

    /// The device that the queue is on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Subscribes to the events about this queue and its device.
    pub fn events(&self) -> Result<DeviceEvents> {
        DeviceEvents::subscribe(self.device(), [Some(self.0.key), None, None])
    }

    pub(crate) fn reserve(&self, entries: u32) -> Result<Reservation> {
        let take = |free: u32| free.checked_sub(entries);
        match self.0.unreserved.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take) {
            Ok(_) => Ok(Reservation { queue: Arc::clone(&self.0), entries, used: false }),
            Err(free) => Err(Error::new(
                ErrorKind::Exhausted,
                format!(
                    "a work queue of {entries} does not fit a completion queue with {free} of {} \
                     entries unreserved; make it as deep as all its send and receive queues \
                     together, and poll it empty after destroying a queue pair",
                    self.0.depth
                ),
            )),
        }
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut sys::ibv_cq {
        self.0.handle.as_ptr()
    }
}

/// Spreads queues over the device's interrupt vectors. Drivers give the first of those to the
/// processors of the device's own NUMA node, so it keeps to that many.
fn next_vector(device: &Device) -> c_int {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    // SAFETY: the context is open.
    let vectors = unsafe { (*device.as_ptr()).num_comp_vectors }.max(1) as u32;
    let vectors = vectors.min(device.locality().processors.unwrap_or(u32::MAX));
    (NEXT.fetch_add(1, Ordering::Relaxed) % vectors) as c_int
}

impl OwnedQueue {
    #[cold]
    fn recover(&self, entries: u32) {
        // If the count has moved, a later poll recovers it.
        let claim =
            self.abandoned.compare_exchange(entries, 0, Ordering::Relaxed, Ordering::Relaxed);
        if claim.is_ok() {
            self.unreserved.fetch_add(entries, Ordering::Relaxed);
        }
    }
}

impl Drop for OwnedQueue {
    fn drop(&mut self) {
        // This waits for unacknowledged events, but each is acknowledged by the call that takes it.
        // SAFETY: its queue pairs held it, so none is in use.
        unsafe { (self.device.verbs().ibv_destroy_cq)(self.handle.as_ptr()) };
    }
}

/// One work queue's room in a completion queue, which it keeps alive.
#[derive(Debug)]
pub(crate) struct Reservation {
    queue: Arc<OwnedQueue>,
    entries: u32,
    used: bool,
}

impl Reservation {
    pub(crate) fn queue_key(&self) -> Key {
        self.queue.key
    }

    pub(crate) fn queue(&self) -> CompletionQueue {
        CompletionQueue(Arc::clone(&self.queue))
    }

    /// Notes that the work queue exists, and so may leave completions behind.
    pub(crate) fn mark_used(&mut self) {
        self.used = true;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.used {
            // Release publishes the queue pair's destruction to the acquire in `poll`.
            self.queue.abandoned.fetch_add(self.entries, Ordering::Release);
        } else {
            self.queue.unreserved.fetch_add(self.entries, Ordering::Relaxed);
        }
    }
}
