//! A listener, or one end of a connection.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};
use std::net::SocketAddr;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use super::params::private_data_len;
use super::socket_address::SocketAddress;
use super::{CmChannel, ConnectParams, OwnedId};
use crate::key::Key;
use crate::sys::{self, Handle};
use crate::{Device, Error, Port, Result};

const MAX_CONNECT_DATA: u8 = 56;
const MAX_ACCEPT_DATA: u8 = 196;
const MAX_REJECT_DATA: u8 = 148;

/// rdma_cm's counterpart of a stream socket. Calls start a step, and a
/// [`CmEvent`](crate::CmEvent) on the id's channel ends it; give each step a deadline.
///
/// - To listen: [`bind`](Self::bind) and [`listen`](Self::listen). Each request brings a new id; make
///   a queue pair on it, post receives, and [`accept`](Self::accept).
/// - To connect: [`resolve_addr`](Self::resolve_addr), [`resolve_route`](Self::resolve_route), make a
///   queue pair, post receives, and [`connect`](Self::connect).
///
/// The id is destroyed, and its port freed, once this handle and everything made on its
/// [`device`](Self::device) have been dropped.
#[derive(Debug)]
pub struct CmId(pub(crate) Arc<OwnedId>);

/// Tells apart the ids that share a channel. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CmIdKey(pub(super) Key);

impl CmId {
    /// Creates an id for reliable connections, whose events go to `channel`.
    pub fn new(channel: &CmChannel) -> Result<Self> {
        OwnedId::create(&channel.0, sys::RDMA_PS_TCP).map(Self::from_owned)
    }

    pub(super) fn from_owned(id: OwnedId) -> Self {
        Self(Arc::new(id))
    }

    /// The key that comes with this id's events.
    pub fn key(&self) -> CmIdKey {
        CmIdKey(self.0.state.key)
    }

    /// Sends this id's events, those already waiting included, to `channel`.
    pub fn migrate(&self, channel: &CmChannel) -> Result<()> {
        self.0.migrate(&channel.0)
    }

    /// Binds to a local address. Port 0 picks a free one, and a wildcard address covers every device.
    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        let mut raw = SocketAddress::new(address);
        self.0
            // SAFETY: the id is alive and locked, and the address outlives the call.
            .call(|library, id| unsafe { (library.rdma_bind_addr)(id, raw.as_mut_ptr()) })
            .map_err(|errno| Error::os(format_args!("bind to {address}"), errno))
    }

    /// Starts listening, with at most `backlog` requests waiting on the channel. The kernel caps
    /// that at `net.rdma_ucm.max_backlog`, and takes 0 to mean the cap.
    pub fn listen(&self, backlog: u32) -> Result<()> {
        let backlog = c_int::try_from(backlog).unwrap_or(c_int::MAX);
        self.0
            // SAFETY: the id is alive and locked.
            .call(|library, id| unsafe { (library.rdma_listen)(id, backlog) })
            .map_err(|errno| Error::os("listen", errno))
    }

    /// Starts finding the device that reaches `peer`, from `source` if one is given.
    ///
    /// Keep `timeout` short, and call again after a failure if there is time left. When the peer is
    /// not in the neighbour table yet, even success may be reported only as the timeout ends.
    pub fn resolve_addr(
        &self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        timeout: Duration,
    ) -> Result<()> {
        let mut raw_source = source.map(SocketAddress::new);
        let from = raw_source.as_mut().map_or(ptr::null_mut(), SocketAddress::as_mut_ptr);
        let mut to = SocketAddress::new(peer);
        self.0
            // SAFETY: the id is alive and locked, and the addresses outlive the call.
            .call(|library, id| unsafe {
                (library.rdma_resolve_addr)(id, from, to.as_mut_ptr(), milliseconds(timeout))
            })
            .map_err(|errno| match source {
                Some(source) => Error::os(format_args!("resolve {peer} from {source}"), errno),
                None => Error::os(format_args!("resolve {peer}"), errno),
            })
    }

    /// Starts finding a path to the resolved address.
    pub fn resolve_route(&self, timeout: Duration) -> Result<()> {
        self.context()?;
        self.0
            // SAFETY: the id is alive and locked, and has a device.
            .call(|library, id| unsafe { (library.rdma_resolve_route)(id, milliseconds(timeout)) })
            .map_err(|errno| Error::os("find a route to the peer", errno))
    }

    /// Sets how long a packet may go unacknowledged before it is sent again. Call it before
    /// connecting or accepting.
    ///
    /// The time is rounded up to 4.096 µs times a power of two, from 8 µs to 2.4 hours. iWARP leaves
    /// retransmission to TCP, and ignores it.
    pub fn set_ack_timeout(&self, timeout: Duration) -> Result<()> {
        let mut exponent = [ack_timeout_exponent(timeout)];
        self.set_option(sys::RDMA_OPTION_ID, sys::RDMA_OPTION_ID_ACK_TIMEOUT, &mut exponent)
            .map_err(|errno| Error::os("set the ack timeout", errno))
    }

    pub(super) fn set_option(
        &self,
        level: c_uint,
        option: c_uint,
        value: &mut [u8],
    ) -> Result<(), i32> {
        // SAFETY: the id is alive and locked, and the value has that length.
        self.0.call(|library, id| unsafe {
            (library.rdma_set_option)(id, level, option, value.as_mut_ptr().cast(), value.len())
        })
    }

    /// The most that [`ConnectParams::initiator_depth`] and then
    /// [`responder_resources`](ConnectParams::responder_resources) can be, by the device and by the
    /// request that brought this id.
    pub fn max_read_depths(&self) -> Result<(u8, u8)> {
        let (limits, (initiator, responder)) =
            (self.device()?.limits()?, self.0.state.read_depths());
        Ok((
            initiator.min(limits.max_initiator_depth),
            responder.min(limits.max_responder_resources),
        ))
    }

    /// Asks the peer for a connection. The id must have a route and a queue pair.
    ///
    /// On iWARP this may block, with every other id of its channel, until TCP has connected or given
    /// up. From then until its event, so may dropping the id or its queue pair.
    pub fn connect(&self, params: &ConnectParams<'_>) -> Result<()> {
        let mut raw = params.to_raw(MAX_CONNECT_DATA)?;
        self.require_queue_pair("connect")?;
        self.0.state.limit_read_depths(&raw);
        self.0
            // SAFETY: the id is alive and locked, and has a device. `params` outlives the call.
            .call(|library, id| unsafe { (library.rdma_connect)(id, &mut raw) })
            .map_err(|errno| Error::os("connect", errno))
    }

    /// Accepts the request that brought this id, which must have a queue pair. Data can arrive
    /// before the `Established` event does.
    pub fn accept(&self, params: &ConnectParams<'_>) -> Result<()> {
        let mut raw = params.to_raw(MAX_ACCEPT_DATA)?;
        self.require_queue_pair("accept")?;
        self.0.state.limit_read_depths(&raw);
        self.0
            // SAFETY: the id is alive and locked, and has a device. `params` outlives the call.
            .call(|library, id| unsafe { (library.rdma_accept)(id, &mut raw) })
            .map_err(|errno| Error::os("accept a connection", errno))
    }

    /// Rejects the request that brought this id, with at most 148 bytes for the peer.
    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        let len = private_data_len(private_data, MAX_REJECT_DATA)?;
        self.0
            // SAFETY: the id is alive and locked, and the data has that length.
            .call(|library, id| unsafe {
                (library.rdma_reject)(id, private_data.as_ptr().cast(), len)
            })
            .map_err(|errno| Error::os("reject a connection", errno))
    }

    /// Completes a connection whose last handshake packet was lost or overtaken. Call it on
    /// [`CommunicationEstablished`](crate::DeviceEvent::CommunicationEstablished); it does no harm
    /// if the connection is complete already.
    pub fn notify_established(&self) -> Result<()> {
        // SAFETY: the id is alive and locked.
        let notified = self
            .0
            .call(|library, id| unsafe { (library.rdma_notify)(id, sys::IBV_EVENT_COMM_EST) });
        match notified {
            Ok(()) | Err(libc::EISCONN) => Ok(()),
            Err(errno) => Err(Error::os("confirm a connection", errno)),
        }
    }

    /// Ends the connection and flushes outstanding work, so first await the sends that matter. Both
    /// sides call it.
    pub fn disconnect(&self) -> Result<()> {
        self.0
            // SAFETY: the id is alive and locked.
            .call(|library, id| unsafe { (library.rdma_disconnect)(id) })
            .map_err(|errno| Error::os("disconnect", errno))
    }

    /// This end's address, once it is bound or resolved.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        // SAFETY: the id is alive and locked, and the union is as large as its storage member.
        let read = |id: *mut sys::rdma_cm_id| unsafe {
            *(*id).route.addr.__bindgen_anon_1.src_storage.as_ref()
        };
        SocketAddress(self.0.with(|_, id| read(id))).to_std()
    }

    /// The other end's address, once there is one.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        // SAFETY: as in `local_addr`.
        let read = |id: *mut sys::rdma_cm_id| unsafe {
            *(*id).route.addr.__bindgen_anon_2.dst_storage.as_ref()
        };
        SocketAddress(self.0.with(|_, id| read(id))).to_std()
    }

    /// The device that the id is on. It keeps the id alive.
    ///
    /// # Errors
    ///
    /// If there is none yet. A wildcard listener never has one.
    pub fn device(&self) -> Result<Device> {
        // SAFETY: the context is this id's, and an id never changes device.
        unsafe { Device::lent(self.context()?, Arc::clone(&self.0)) }
    }

    /// The state of the device's port that the id is on.
    pub fn port(&self) -> Result<Port> {
        // SAFETY: the id is alive and locked.
        self.device()?.port(self.0.with(|_, id| unsafe { (*id).port_num }))
    }

    fn context(&self) -> Result<Handle<sys::ibv_context>> {
        // SAFETY: the id is alive and locked.
        Handle::new(self.0.with(|_, id| unsafe { (*id).verbs })).ok_or_else(|| {
            Error::invalid(
                "the id has no device yet; bind it to a device's address, or resolve an address \
                 and wait for the event",
            )
        })
    }

    /// Also shows that the id has a device, without which the library would crash.
    fn require_queue_pair(&self, action: &str) -> Result<()> {
        // SAFETY: the id is alive and locked.
        if self.0.with(|_, id| unsafe { (*id).qp.is_null() }) {
            return Err(Error::invalid(format!(
                "cannot {action} without a queue pair; make one on this id first"
            )));
        }
        Ok(())
    }
}

fn milliseconds(timeout: Duration) -> c_int {
    c_int::try_from(timeout.as_millis()).unwrap_or(c_int::MAX).max(1)
}

/// Never 0, which would mean no timeout.
pub(crate) fn ack_timeout_exponent(timeout: Duration) -> u8 {
    (1..31).find(|exponent| 4096 << exponent >= timeout.as_nanos()).unwrap_or(31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ack_timeout_rounds_up_and_is_never_infinite() {
        assert_eq!(ack_timeout_exponent(Duration::ZERO), 1);
        assert_eq!(ack_timeout_exponent(Duration::from_nanos(4096 << 14)), 14);
        assert_eq!(ack_timeout_exponent(Duration::from_millis(68)), 15);
        assert_eq!(ack_timeout_exponent(Duration::MAX), 31);
    }
}
