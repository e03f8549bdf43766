//! A queue pair that receives whole Ethernet frames, and the flows that feed it.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::chain::{Chain, Target};
use super::{PostError, ReceiveRequest};
use crate::completion_queue::Reservation;
use crate::key::Key;
use crate::sys::{self, Handle};
use crate::{
    CompletionQueue, DeviceEvents, Error, ErrorKind, EthernetPort, FlowRule, ProtectionDomain,
    Result,
};

const GRANT_NET_RAW: &str = "raw packets need CAP_NET_RAW: grant it with `setcap cap_net_raw+ep \
    PROGRAM`, `AmbientCapabilities=` in a systemd unit or `--cap-add NET_RAW` for a container";
const USE_A_CARD: &str = "use a card with raw-packet queue pairs and flow steering, such as a \
    ConnectX in Ethernet mode";

/// A raw-packet queue pair, for receiving. It is destroyed once it and its [`Flow`]s are dropped.
///
/// A frame that finds no receive is lost, and nobody is told. Each receive must hold the port's
/// [longest frame](EthernetPort::max_frame_len), or a long one fails the queue pair.
///
/// This has run only against a test device, never on a card.
#[derive(Debug)]
pub struct PacketPair {
    chain: Chain<sys::ibv_recv_wr>,
    owned: Arc<OwnedPair>,
}

#[derive(Debug)]
struct OwnedPair {
    handle: Handle<sys::ibv_qp>,
    /// Work posted after a failure may never complete. The flag guards no other data.
    failed: AtomicBool,
    key: Key,
    depth: u32,
    reservation: Reservation,
    domain: ProtectionDomain,
    port: EthernetPort,
}

impl PacketPair {
    /// Creates a queue pair on `port`, ready for `depth` receives: from 1 to the device's
    /// [limit](crate::DeviceLimits). No frame comes until one is [steered](Self::steer) to it.
    ///
    /// # Errors
    ///
    /// - [`Unsupported`](ErrorKind::Unsupported) if the device has no such queue pairs or no flow
    ///   steering, as Soft-RoCE has not.
    /// - [`PermissionDenied`](ErrorKind::PermissionDenied) without `CAP_NET_RAW`.
    /// - [`LockedMemory`](ErrorKind::LockedMemory) if the queue does not fit `RLIMIT_MEMLOCK`.
    /// - [`Exhausted`](ErrorKind::Exhausted) if `completions` has too little unreserved room.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if `domain` or `completions` is not on the port's
    ///   device, or `depth` is out of range.
    pub fn new(
        port: &EthernetPort,
        domain: &ProtectionDomain,
        completions: &CompletionQueue,
        depth: u32,
    ) -> Result<Self> {
        let device = &port.device;
        check(device == domain.device() && device == completions.device(), port, depth)?;
        // Nothing is ever sent, so the send queue needs no room.
        let mut reservation = completions.reserve(depth)?;
        let key = Key::unique();
        let mut attr = sys::ibv_qp_init_attr {
            qp_context: key.to_context(),
            send_cq: completions.as_ptr(),
            recv_cq: completions.as_ptr(),
            cap: sys::ibv_qp_cap {
                max_send_wr: 1,
                max_recv_wr: depth,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: sys::IBV_QPT_RAW_PACKET,
            ..Default::default()
        };
        // SAFETY: the domain and the completion queue are alive, and on one context.
        let created = unsafe { (device.verbs().ibv_create_qp)(domain.as_ptr(), &mut attr) };
        let handle = Handle::created(created).map_err(|errno| {
            let name = device.name();
            refusal(format!("create a raw-packet queue pair of {depth} receives on {name}"), errno)
        })?;
        reservation.mark_used();
        let (domain, port, failed) = (domain.clone(), port.clone(), AtomicBool::new(false));
        let owned = OwnedPair { handle, failed, key, depth, reservation, domain, port };
        owned.enter(sys::IBV_QPS_INIT, sys::IBV_QP_STATE | sys::IBV_QP_PORT)?;
        owned.enter(sys::IBV_QPS_RTR, sys::IBV_QP_STATE)?;
        Ok(Self { chain: Chain::new(depth), owned: Arc::new(owned) })
    }

    /// Brings the frames that match `rule` here, in place of the kernel, until the result is dropped.
    /// Post receives first.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a wildcard address, port 0 or a source of the
    /// other IP version, and [`Unsupported`](ErrorKind::Unsupported) if the device cannot match it.
    pub fn steer(&self, rule: FlowRule) -> Result<Flow> {
        let port = &self.owned.port;
        let mut encoded = rule.encode(port.number, port.mac)?;
        // SAFETY: the queue pair is alive, and the header's counts describe what follows it.
        let created =
            unsafe { sys::ibv_create_flow(self.owned.handle.as_ptr(), encoded.as_mut_ptr()) };
        let handle = created.map_err(|errno| {
            let action = format!("add a flow rule for {rule} on {}", port.device.name());
            match errno {
                libc::ENOMEM | libc::ENOSPC => {
                    let remedy = "the card's table is full: receive on fewer addresses";
                    Error::explained(ErrorKind::Exhausted, action, errno, remedy)
                }
                _ => refusal(action, errno),
            }
        })?;
        Ok(Flow { handle, _queue_pair: Arc::clone(&self.owned) })
    }

    /// Like [`ReceiveQueue::post`](super::ReceiveQueue::post). A frame starts at the first byte of
    /// its receive, and may end in padding.
    ///
    /// # Safety
    ///
    /// As for [`ReceiveQueue::post`](super::ReceiveQueue::post).
    #[inline]
    pub unsafe fn post<'a>(
        &mut self,
        requests: impl IntoIterator<Item = ReceiveRequest<'a>>,
    ) -> Result<usize, PostError> {
        let owned = &*self.owned;
        let links = requests.into_iter().take(owned.depth as usize);
        // SAFETY: the queue pair is alive and the chain well formed; the caller answers for the bytes.
        let post = |head, bad| unsafe { sys::ibv_post_recv(owned.handle.as_ptr(), head, bad) };
        self.chain.post(owned, links.map(|request| request.to_raw(&owned.domain)), post)
    }

    /// Subscribes to the events about this queue pair, its completion queue and its device.
    pub fn events(&self) -> Result<DeviceEvents> {
        let interest = [Some(self.owned.key), Some(self.owned.reservation.queue_key()), None];
        DeviceEvents::subscribe(&self.owned.port.device, interest)
    }
}

fn check(on_one_context: bool, port: &EthernetPort, depth: u32) -> Result<()> {
    if !on_one_context {
        return Err(Error::invalid(
            "the protection domain or the completion queue is on another context than the port; \
             make them on `EthernetPort::device`",
        ));
    }
    let (name, limits) = (port.device.name(), port.device.limits()?);
    // The kernel asks for the capability before it asks the driver, so this would be hidden.
    if !limits.has_flow_steering {
        let text = format!("{name} cannot steer raw packets to a queue pair; {USE_A_CARD}");
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    let limit = limits.max_queue_depth;
    if !(1..=limit).contains(&depth) {
        let text = format!("{name} cannot queue {depth} receives; ask for 1 to {limit}");
        return Err(Error::invalid(text));
    }
    Ok(())
}

/// Our arguments are checked, so drivers that call them invalid lack the feature.
fn refusal(action: String, errno: i32) -> Error {
    match errno {
        libc::EPERM => Error::explained(ErrorKind::PermissionDenied, action, errno, GRANT_NET_RAW),
        libc::EOPNOTSUPP | libc::ENOSYS | libc::EINVAL | libc::ENXIO => {
            Error::explained(ErrorKind::Unsupported, action, errno, USE_A_CARD)
        }
        _ => Error::pinning(action, errno),
    }
}

impl OwnedPair {
    fn enter(&self, qp_state: sys::ibv_qp_state, mask: sys::ibv_qp_attr_mask) -> Result<()> {
        let mut attr =
            sys::ibv_qp_attr { qp_state, port_num: self.port.number, ..Default::default() };
        let modify = self.port.device.verbs().ibv_modify_qp;
        // SAFETY: the queue pair is alive.
        match unsafe { modify(self.handle.as_ptr(), &mut attr, mask) } {
            0 => Ok(()),
            errno => Err(Error::os("change the state of a raw-packet queue pair", errno)),
        }
    }
}

impl Target for OwnedPair {
    #[inline]
    fn admit(&self) -> Result<()> {
        if self.failed.load(Ordering::Relaxed) {
            let text = "cannot post to a queue pair that has failed; make a new one";
            return Err(Error::new(ErrorKind::QueuePairFailed, text));
        }
        Ok(())
    }

    fn give_up(&self) {
        self.failed.store(true, Ordering::Relaxed);
        // Posts are refused from now on even if the device does not respond to this.
        let _ = self.enter(sys::IBV_QPS_ERR, sys::IBV_QP_STATE);
    }
}

impl Drop for OwnedPair {
    fn drop(&mut self) {
        // Memory is safe even if this fails: a region is unmapped only once it is deregistered.
        // SAFETY: its flows held it, so none is left, and nothing uses it again.
        unsafe { (self.port.device.verbs().ibv_destroy_qp)(self.handle.as_ptr()) };
    }
}

/// A [`FlowRule`] in force. Dropping it gives the frames back to the kernel.
#[derive(Debug)]
#[must_use = "dropping it removes the rule"]
pub struct Flow {
    handle: Handle<sys::ibv_flow>,
    _queue_pair: Arc<OwnedPair>,
}

impl Drop for Flow {
    fn drop(&mut self) {
        // SAFETY: the rule is ours, and its queue pair keeps the context open.
        unsafe { sys::ibv_destroy_flow(self.handle.as_ptr()) };
    }
}
