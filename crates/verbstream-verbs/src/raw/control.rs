//! Creating, failing and destroying a queue pair.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{mem, ptr};

use super::chain::Target;
use super::rnr_timer;
use super::shared_receive_queue::OwnedSharedQueue;
use crate::cm::OwnedId;
use crate::completion_queue::Reservation;
use crate::error::errno;
use crate::key::Key;
use crate::sys::{self, Handle};
use crate::{
    CmId, CompletionQueue, DeviceEvents, Error, ErrorKind, Port, ProtectionDomain, Result,
    Transport,
};

/// How much a queue pair can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capacity {
    /// Sends outstanding at once: from 1 to the device's [limit](crate::DeviceLimits).
    pub sends: u32,
    /// Receives outstanding at once, within the same bounds.
    pub receives: u32,
    /// The longest send whose bytes can travel inside the request, which saves the device a read.
    pub inline_size: u32,
}

impl Capacity {
    /// Those depths, and no inline data.
    pub fn new(sends: u32, receives: u32) -> Self {
        Self { sends, receives, inline_size: 0 }
    }

    /// Asks for inline data, which enlarges every send slot. Devices do not publish their limit, so
    /// the size is halved until it is accepted; [`QueuePairControl::capacity`] has the outcome.
    #[must_use]
    pub fn inline_size(mut self, bytes: u32) -> Self {
        // Several times what any device allows, and far from overflowing a driver's arithmetic.
        self.inline_size = bytes.min(4096);
        self
    }
}

/// The part of a queue pair that is not about posting.
#[derive(Debug)]
pub struct QueuePairControl(pub(super) Arc<OwnedQueuePair>);

impl QueuePairControl {
    /// The number that its completions carry.
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// The depths that were asked for, and the inline size that the device granted.
    pub fn capacity(&self) -> Capacity {
        self.0.capacity
    }

    /// Asks the device how many reads and atomics may be under way at once on the established
    /// connection. More than that wait in the send queue; with 0, none may be posted.
    pub fn initiator_depth(&self) -> Result<u8> {
        let (mut attr, mut init): (sys::ibv_qp_attr, _) = Default::default();
        let mask = sys::IBV_QP_MAX_QP_RD_ATOMIC | sys::IBV_QP_MAX_DEST_RD_ATOMIC;
        let (query, qp) = (self.0.domain.device().verbs().ibv_query_qp, self.0.handle.as_ptr());
        // SAFETY: the queue pair is alive, and both structures are valid for writes.
        let mut ask = || unsafe { query(qp, &mut attr, mask, &mut init) };
        match (self.0.exclusively(&mut ask), &self.0.id) {
            // Some iWARP cards say 0 whatever was agreed, and mana cannot be asked.
            (0, Some(id)) if self.0.is_iwarp && attr.max_rd_atomic == 0 => self.agreed_depth(id),
            (libc::EOPNOTSUPP | libc::ENOSYS, Some(id)) => self.agreed_depth(id),
            // siw swaps the two depths, so only the smaller is sure.
            (0, _) if self.0.is_iwarp => Ok(attr.max_rd_atomic.min(attr.max_dest_rd_atomic)),
            (0, _) => Ok(attr.max_rd_atomic),
            (errno, _) => Err(Error::os("query a queue pair", errno)),
        }
    }

    fn agreed_depth(&self, id: &OwnedId) -> Result<u8> {
        Ok(id.state.read_depths().0.min(self.0.domain.device().limits()?.max_initiator_depth))
    }

    /// Subscribes to the events about this queue pair, its completion queues and its device.
    pub fn events(&self) -> Result<DeviceEvents> {
        let [sends, receives] = self.0.reservations.each_ref().map(Reservation::queue_key);
        DeviceEvents::subscribe(self.0.domain.device(), [self.0.key, sends, receives].map(Some))
    }

    /// Moves the queue pair to the error state. It refuses further posts, and flushes what is
    /// outstanding; a device that has gone flushes nothing, so give any wait for that a deadline.
    pub fn fail(&self) -> Result<()> {
        self.0.fail()
    }

    /// Sets how long the peer waits before it repeats a send that found no receive here. It is
    /// rounded up to one of 32 steps from 10 µs to 655 ms, which is also the default, and the result is
    /// what the device then has. Call it once the connection is accepted or established.
    ///
    /// # Errors
    ///
    /// If the device refuses, as a card may before then, and as iWARP may, which never repeats a send.
    pub fn set_min_rnr_timer(&self, wait: Duration) -> Result<Duration> {
        let attr = sys::ibv_qp_attr { min_rnr_timer: rnr_timer::code(wait), ..Default::default() };
        self.0.modify(attr, sys::IBV_QP_MIN_RNR_TIMER, "set the receiver-not-ready timer")?;
        let (mut attr, mut initial): (sys::ibv_qp_attr, _) = Default::default();
        let (query, qp) = (self.0.domain.device().verbs().ibv_query_qp, self.0.handle.as_ptr());
        // SAFETY: the queue pair is alive, and both outputs are valid for writes.
        match unsafe { query(qp, &mut attr, sys::IBV_QP_MIN_RNR_TIMER, &mut initial) } {
            0 => Ok(rnr_timer::duration(attr.min_rnr_timer)),
            errno => Err(Error::os("read the receiver-not-ready timer", errno)),
        }
    }
}

/// What a new queue pair is connected through.
#[derive(Clone, Copy)]
pub(super) enum Via<'a> {
    Id(&'a CmId),
    /// Its owner, on this port of the domain's device.
    Hand(&'a Port),
}

/// Where a new queue pair's receives are posted.
#[derive(Clone, Copy)]
pub(super) enum Receives<'a> {
    /// To a queue of its own, which reports here.
    Own(&'a CompletionQueue),
    /// The same, and it is a datagram queue pair.
    Datagrams(&'a CompletionQueue),
    Shared(&'a Arc<OwnedSharedQueue>),
}

#[derive(Debug)]
pub(crate) struct OwnedQueuePair {
    /// Dangles once `destroyed` is set, which takes exclusive access.
    pub(crate) handle: Handle<sys::ibv_qp>,
    destroyed: bool,
    /// Work posted after a failure may never complete. The flag guards no other data.
    failed: AtomicBool,
    key: Key,
    pub(super) number: u32,
    pub(super) capacity: Capacity,
    pub(super) max_message_size: u32,
    pub(super) is_iwarp: bool,
    id: Option<Arc<OwnedId>>,
    reservations: [Reservation; 2],
    _shared_receives: Option<Arc<OwnedSharedQueue>>,
    pub(crate) domain: ProtectionDomain,
}

impl OwnedQueuePair {
    pub(super) fn create(
        via: Via<'_>,
        domain: &ProtectionDomain,
        send_completions: &CompletionQueue,
        receives: Receives<'_>,
        capacity: Capacity,
    ) -> Result<Self> {
        let datagrams = matches!(receives, Receives::Datagrams(_));
        let (id, device, port) = match via {
            Via::Id(id) => {
                id.require_kind(datagrams)?;
                (Some(Arc::clone(&id.0)), id.device()?, id.port()?)
            }
            Via::Hand(port) => (None, domain.device().clone(), *port),
        };
        let (receive_completions, shared) = match receives {
            Receives::Own(completions) | Receives::Datagrams(completions) => (completions, None),
            Receives::Shared(queue) => (&queue.reservation.queue(), Some(queue)),
        };
        if [domain.device(), send_completions.device(), receive_completions.device()]
            != [&device; 3]
        {
            return Err(Error::invalid(
                "the protection domain or a completion queue is on another context than the \
                 connection; make them on `CmId::device`",
            ));
        }
        let Capacity { sends, receives, inline_size } = capacity;
        let receives = if shared.is_some() { 0 } else { receives };
        let limit = device.limits()?.max_queue_depth;
        if !(1..=limit).contains(&sends) || (shared.is_none() && !(1..=limit).contains(&receives)) {
            return Err(Error::invalid(format!(
                "{} cannot queue {sends} sends and {receives} receives; ask for 1 to {limit} of each",
                device.name()
            )));
        }

        let mut reservations =
            [send_completions.reserve(sends)?, receive_completions.reserve(receives)?];

        let key = Key::unique();
        let attr = sys::ibv_qp_init_attr {
            qp_context: key.to_context(),
            send_cq: send_completions.as_ptr(),
            recv_cq: receive_completions.as_ptr(),
            srq: shared.map_or(ptr::null_mut(), |queue| queue.handle.as_ptr()),
            cap: sys::ibv_qp_cap {
                max_send_wr: sends,
                max_recv_wr: receives,
                max_send_sge: 1,
                max_recv_sge: shared.is_none().into(),
                max_inline_data: inline_size,
            },
            qp_type: if datagrams { sys::IBV_QPT_UD } else { sys::IBV_QPT_RC },
            ..Default::default()
        };
        // SAFETY: the queues are alive, and all is on the id's context.
        let (handle, inline_size) = unsafe { create_with_most_inline(id.as_deref(), domain, attr) }
            .map_err(|errno| {
                if errno == libc::EOPNOTSUPP {
                    let kind = if datagrams { "datagrams" } else { "reliable connections" };
                    let remedy = format!(
                        "{} has no {kind}; use another device, or the kernel's TCP or UDP",
                        device.name()
                    );
                    return Error::explained(
                        ErrorKind::Unsupported,
                        "create a queue pair",
                        errno,
                        &remedy,
                    );
                }
                let action =
                    format!("create a queue pair for {sends} sends and {receives} receives");
                Error::pinning(action, errno)
            })?;
        reservations.iter_mut().for_each(Reservation::mark_used);
        Ok(Self {
            // SAFETY: the queue pair was just created.
            number: unsafe { (*handle.as_ptr()).qp_num },
            handle,
            destroyed: false,
            failed: AtomicBool::new(false),
            key,
            // The device may have rounded the depths up, but only these have completion room.
            capacity: Capacity { sends, receives, inline_size },
            max_message_size: port.max_message_size,
            is_iwarp: device.transport() == Transport::Iwarp,
            id,
            reservations,
            _shared_receives: shared.cloned(),
            domain: domain.clone(),
        })
    }

    #[inline]
    pub(super) fn check_usable(&self) -> Result<()> {
        if self.failed.load(Ordering::Relaxed) {
            return Err(Error::new(
                ErrorKind::QueuePairFailed,
                "cannot post to a queue pair that has failed; make a new connection",
            ));
        }
        Ok(())
    }

    /// For when the device has entered the error state by itself.
    pub(super) fn note_failure(&self) {
        self.failed.store(true, Ordering::Relaxed);
    }

    pub(super) fn fail(&self) -> Result<()> {
        self.note_failure();
        let attr = sys::ibv_qp_attr { qp_state: sys::IBV_QPS_ERR, ..Default::default() };
        self.modify(attr, sys::IBV_QP_STATE, "move a queue pair to the error state")
    }

    /// The id that it was made on.
    pub(crate) fn id(&self) -> Result<&Arc<OwnedId>> {
        self.id
            .as_ref()
            .ok_or_else(|| Error::invalid("this queue pair has no rdma_cm id; make it on one"))
    }

    /// Runs `call` while librdmacm cannot modify the queue pair.
    fn exclusively<R>(&self, call: impl FnOnce() -> R) -> R {
        match &self.id {
            Some(id) => id.with(|_, _| call()),
            None => call(),
        }
    }

    pub(super) fn modify(
        &self,
        mut attr: sys::ibv_qp_attr,
        mask: sys::ibv_qp_attr_mask,
        action: &str,
    ) -> Result<()> {
        let modify = self.domain.device().verbs().ibv_modify_qp;
        let qp = self.handle.as_ptr();
        // SAFETY: the queue pair is alive, and the id's lock keeps librdmacm from modifying it too.
        match self.exclusively(|| unsafe { modify(qp, &mut attr, mask) }) {
            0 => Ok(()),
            errno => Err(Error::os(action, errno)),
        }
    }

    pub(super) fn destroy(&mut self) -> Result<()> {
        if mem::replace(&mut self.destroyed, true) {
            return Ok(());
        }
        // The id may outlive us, so tell the peer now. Both steps fail harmlessly if there is no
        // connection or no device.
        if let Some(id) = &self.id {
            // SAFETY: the id is alive and locked.
            let _ = id.call(|library, id| unsafe { (library.rdma_disconnect)(id) });
        }
        let _ = self.fail();
        let destroy = self.domain.device().verbs().ibv_destroy_qp;
        // `rdma_destroy_qp` does the same, but hides the result.
        let result = match &self.id {
            // SAFETY: the id is alive and locked, and neither it nor we use the queue pair again.
            Some(id) => id.with(|_, id| unsafe {
                (*id).qp = ptr::null_mut();
                destroy(self.handle.as_ptr())
            }),
            // SAFETY: we do not use the queue pair again.
            None => unsafe { destroy(self.handle.as_ptr()) },
        };
        match result {
            0 => Ok(()),
            errno => Err(Error::os("destroy a queue pair", errno)),
        }
    }
}

impl Target for OwnedQueuePair {
    #[inline]
    fn admit(&self) -> Result<()> {
        self.check_usable()
    }

    fn give_up(&self) {
        // Posts are refused from now on even if the device does not respond to this.
        let _ = self.fail();
    }
}

impl Drop for OwnedQueuePair {
    fn drop(&mut self) {
        // Memory is safe even if this fails: a region is unmapped only once it is deregistered.
        let _ = self.destroy();
    }
}

/// Returns the queue pair and its real inline size, or the `errno` of the attempt with none.
///
/// # Safety
///
/// The queues in `wanted` are alive, and they and `domain` are on the id's context.
unsafe fn create_with_most_inline(
    id: Option<&OwnedId>,
    domain: &ProtectionDomain,
    mut wanted: sys::ibv_qp_init_attr,
) -> Result<(Handle<sys::ibv_qp>, u32), i32> {
    loop {
        // A copy, since even a failed call may write to it.
        let mut attr = sys::ibv_qp_init_attr { ..wanted };
        let created = match id {
            // SAFETY: the id is alive and locked; the rest is the caller's promise.
            Some(id) => id.with(|library, id| unsafe {
                match (library.rdma_create_qp)(id, domain.as_ptr(), &mut attr) {
                    0 => Handle::created((*id).qp),
                    _ => Err(errno()),
                }
            }),
            // SAFETY: the caller's promise.
            None => Handle::created(unsafe {
                (domain.device().verbs().ibv_create_qp)(domain.as_ptr(), &mut attr)
            }),
        };
        match created {
            Ok(handle) => return Ok((handle, attr.cap.max_inline_data)),
            Err(errno) if wanted.cap.max_inline_data == 0 => return Err(errno),
            Err(_) => wanted.cap.max_inline_data /= 2,
        }
    }
}
