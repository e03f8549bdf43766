//! Receives that many queue pairs draw on.

#![allow(unsafe_code)]

use std::sync::Arc;

use super::chain::{Chain, Target};
use super::{PostError, ReceiveRequest};
use crate::completion_queue::Reservation;
use crate::key::Key;
use crate::sys::{self, Handle};
use crate::{CompletionQueue, DeviceEvents, Error, ErrorKind, ProtectionDomain, Result};

/// One queue of receives for any number of queue pairs, which are made with
/// [`QueuePair::with_shared_receives`](super::QueuePair::with_shared_receives).
///
/// A message takes the oldest receive, and its completion [names](crate::WorkCompletion::qp_num) the
/// queue pair that it came through. When a queue pair fails, only a receive that it had begun to
/// fill completes with an error; the others stay posted.
///
/// The queue is destroyed once its handles and all its queue pairs have been dropped.
#[derive(Debug)]
pub struct SharedReceiveQueue {
    chain: Chain<sys::ibv_recv_wr>,
    pub(super) queue: Arc<OwnedSharedQueue>,
}

#[derive(Debug)]
pub(super) struct OwnedSharedQueue {
    pub(super) handle: Handle<sys::ibv_srq>,
    key: Key,
    depth: u32,
    pub(super) reservation: Reservation,
    pub(super) domain: ProtectionDomain,
}

impl SharedReceiveQueue {
    /// Creates a queue of `depth` receives, from 1 to the device's [limit](crate::DeviceLimits).
    /// They all complete to `completions`, in which that much room is reserved once.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) if the device has no such queues, or
    /// [`Exhausted`](ErrorKind::Exhausted) if `completions` has too little unreserved room.
    pub fn new(
        domain: &ProtectionDomain,
        completions: &CompletionQueue,
        depth: u32,
    ) -> Result<Self> {
        let device = domain.device();
        if completions.device() != device {
            return Err(Error::invalid(
                "the completion queue is on another context than the protection domain; make both \
                 on one `Device`",
            ));
        }
        let (name, limits) = (device.name(), device.limits()?);
        if limits.max_shared_queues == 0 {
            let text = format!(
                "{name} has no shared receive queues; give each queue pair its own receives"
            );
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        let limit = limits.max_shared_queue_depth;
        if !(1..=limit).contains(&depth) {
            return Err(Error::invalid(format!(
                "{name} cannot make a shared queue of {depth} receives; ask for 1 to {limit}"
            )));
        }
        let mut reservation = completions.reserve(depth)?;
        let key = Key::unique();
        let mut attr = sys::ibv_srq_init_attr {
            srq_context: key.to_context(),
            attr: sys::ibv_srq_attr { max_wr: depth, max_sge: 1, srq_limit: 0 },
        };
        // SAFETY: the domain is alive, and `attr` is valid for writes.
        let created = unsafe { (device.verbs().ibv_create_srq)(domain.as_ptr(), &mut attr) };
        let handle = Handle::created(created).map_err(|errno| {
            Error::pinning(format_args!("create a shared queue of {depth} receives"), errno)
        })?;
        reservation.mark_used();
        let queue = OwnedSharedQueue { handle, key, depth, reservation, domain: domain.clone() };
        Ok(Self { chain: Chain::new(depth), queue: Arc::new(queue) })
    }

    /// The number of receives that was asked for.
    pub fn depth(&self) -> u32 {
        self.queue.depth
    }

    /// Subscribes to the events about this queue, its completion queue and its device.
    pub fn events(&self) -> Result<DeviceEvents> {
        let interest = [Some(self.queue.key), Some(self.queue.reservation.queue_key()), None];
        DeviceEvents::subscribe(self.queue.domain.device(), interest)
    }

    /// Posts `requests` as one chain, of at most the queue's depth, and says how many that was.
    ///
    /// Keep no more receives outstanding (posted, and their completions not yet polled) than that
    /// depth. The completion queue has no room for more, and may overrun.
    ///
    /// # Safety
    ///
    /// Until a posted request's completion is polled, or this queue is destroyed, nothing else may
    /// read or write its bytes, and its region must stay alive. The completion must not be passed to
    /// the safe [`QueuePair::complete`](crate::QueuePair::complete), which trusts ids.
    #[inline]
    pub unsafe fn post<'a>(
        &mut self,
        requests: impl IntoIterator<Item = ReceiveRequest<'a>>,
    ) -> Result<usize, PostError> {
        let queue = &*self.queue;
        let requests = requests.into_iter().take(queue.depth as usize);
        let links = requests.map(|request| request.to_raw(&queue.domain));
        // SAFETY: the queue is alive and the chain well formed; the caller answers for the bytes.
        let post = |head, bad| unsafe { sys::ibv_post_srq_recv(queue.handle.as_ptr(), head, bad) };
        self.chain.post(queue, links, post)
    }
}

/// Another handle to the same queue. Each may post from a thread of its own.
impl Clone for SharedReceiveQueue {
    fn clone(&self) -> Self {
        Self { chain: Chain::new(self.queue.depth), queue: Arc::clone(&self.queue) }
    }
}

/// A shared queue has no error state to be moved to.
impl Target for OwnedSharedQueue {
    fn admit(&self) -> Result<()> {
        Ok(())
    }

    fn give_up(&self) {}
}

impl Drop for OwnedSharedQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs held it, so none is in use.
        unsafe { (self.domain.device().verbs().ibv_destroy_srq)(self.handle.as_ptr()) };
    }
}
