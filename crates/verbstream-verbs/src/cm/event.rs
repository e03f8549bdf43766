//! Connection events, copied out of the library.

#![allow(unsafe_code)]

use std::slice;
use std::sync::Arc;

use super::channel::OwnedChannel;
use super::owned_id::IdState;
use super::{CmId, OwnedId};
use crate::sys::{self, Handle};
use crate::{Destination, Error, ErrorKind};

/// InfiniBand's reject reasons for "invalid service ID" and "consumer reject".
const NO_LISTENER: i32 = 8;
const REJECTED_BY_PROGRAM: i32 = 28;

/// Something that happened to a [`CmId`]. Be ready for any of them at any time.
///
/// Private data may arrive padded with zeros, so it must tell its own length.
#[derive(Debug)]
#[non_exhaustive]
pub enum CmEvent {
    /// [`CmId::resolve_addr`] has finished, and the id has a device.
    AddressResolved,
    /// [`CmId::resolve_route`] has finished.
    RouteResolved,
    /// A peer wants to connect to this listener.
    ConnectRequest {
        /// The new connection, to accept or reject; dropping it rejects it too. Its events come to
        /// the listener's channel until it is [migrated](CmId::migrate).
        id: CmId,
        /// What the peer passed to [`CmId::connect`].
        private_data: Vec<u8>,
    },
    /// The connection is ready.
    Established {
        /// On the side that connected, what the peer passed to [`CmId::accept`].
        private_data: Vec<u8>,
    },
    /// [`CmId::look_up`] was answered.
    Found {
        /// The queue pair that takes the datagrams.
        destination: Destination,
        /// What the peer passed to [`CmId::answer`].
        private_data: Vec<u8>,
    },
    /// [`DatagramPair::join`](crate::raw::DatagramPair::join) has finished.
    Joined {
        /// The group.
        destination: Destination,
    },
    /// The peer said no, or nothing listens there.
    Rejected {
        /// Which of those it was.
        error: Error,
        /// What the peer passed to [`CmId::reject`].
        private_data: Vec<u8>,
    },
    /// Resolving, connecting or joining failed, or a group was lost.
    Failed(Error),
    /// The peer disconnected or died; the two look alike. Posted work stays posted until this side
    /// calls [`CmId::disconnect`] too.
    Disconnected,
    /// The device is being removed, which may wait until everything made on it is dropped.
    DeviceRemoved,
    /// An event that calls for no action, such as `TIMEWAIT_EXIT`, by its number in `rdma_cma.h`.
    Other(u32),
}

impl CmEvent {
    /// # Safety
    ///
    /// `raw` came from `channel`, whose lock is held. It is not yet acknowledged, and is copied once.
    pub(super) unsafe fn copy(
        raw: &sys::rdma_cm_event,
        state: &IdState,
        errno: i32,
        channel: &Arc<OwnedChannel>,
    ) -> Self {
        // SAFETY: the events that this is called for fill in `conn`, or `ud`, which starts alike.
        let private_data = || unsafe {
            let conn = &raw.param.conn;
            if conn.private_data.is_null() {
                return Vec::new();
            }
            slice::from_raw_parts(conn.private_data.cast(), conn.private_data_len.into()).to_vec()
        };
        // SAFETY: the id is valid until the acknowledgement, and `ud` is plain integers.
        let (for_datagrams, destination) = unsafe {
            let sys::rdma_ud_param { ah_attr: path, qp_num, qkey, .. } = raw.param.ud;
            ((*raw.id).ps == sys::RDMA_PS_UDP, Destination { path, qp_num, qkey })
        };
        match (raw.event, Handle::new(raw.id)) {
            (sys::RDMA_CM_EVENT_ESTABLISHED, _) if for_datagrams => {
                Self::Found { destination, private_data: private_data() }
            }
            // A positive status is the peer's own answer to a lookup.
            (sys::RDMA_CM_EVENT_UNREACHABLE, _) if for_datagrams && raw.status > 0 => {
                let text = "nothing takes datagrams there; check the address and port, and start the receiver first";
                let error = Error::new(ErrorKind::ConnectionRefused, text);
                Self::Rejected { error, private_data: private_data() }
            }
            (sys::RDMA_CM_EVENT_MULTICAST_JOIN, _) => Self::Joined { destination },
            (sys::RDMA_CM_EVENT_CONNECT_REQUEST, Some(handle)) => {
                // SAFETY: a request brings a new id, which is ours to destroy.
                let id = unsafe { OwnedId::adopt(handle, channel, true) };
                if !for_datagrams {
                    // SAFETY: a request for a connection fills in `conn`.
                    id.state.limit_read_depths(unsafe { &raw.param.conn });
                }
                Self::ConnectRequest { private_data: private_data(), id: CmId::from_owned(id) }
            }
            (sys::RDMA_CM_EVENT_ESTABLISHED, _) => {
                if !state.is_passive {
                    // SAFETY: it has the peer's answer in `conn`.
                    state.limit_read_depths(unsafe { &raw.param.conn });
                }
                Self::Established { private_data: private_data() }
            }
            (sys::RDMA_CM_EVENT_REJECTED, _) => {
                Self::Rejected { error: rejection(raw.status), private_data: private_data() }
            }
            (event, _) => Self::without_data(event, raw.status, errno),
        }
    }

    /// `left_over` is what reading the event left in `errno`.
    fn without_data(event: sys::rdma_cm_event_type, status: i32, left_over: i32) -> Self {
        // Anything but a negative errno is the transport's own code.
        let errno = if status < 0 { status } else { libc::EHOSTUNREACH };
        // For a step of its own that fails, librdmacm gives -1, which is not `-EPERM`.
        let failed = |action| {
            Self::Failed(match (status, left_over) {
                (-1, libc::EOPNOTSUPP) if event == sys::RDMA_CM_EVENT_MULTICAST_ERROR => {
                    let remedy = "the device has no multicast; send to each receiver, or use the kernel's UDP";
                    Error::explained(ErrorKind::Unsupported, action, left_over, remedy)
                }
                (-1, libc::ENODEV) => {
                    let remedy = "the route leads to a device that this process cannot open; pass its \
                                  /dev/infiniband/uverbs* node to the container, or install its provider \
                                  (ibverbs-providers on Debian)";
                    Error::explained(ErrorKind::NoDevice, action, left_over, remedy)
                }
                (-1, _) => {
                    let text = format!(
                        "cannot {action}: librdmacm gives no cause; see `dmesg` for the driver's"
                    );
                    Error::new(ErrorKind::Other, text)
                }
                _ => Error::os(action, errno),
            })
        };
        match event {
            sys::RDMA_CM_EVENT_ADDR_RESOLVED => Self::AddressResolved,
            sys::RDMA_CM_EVENT_ROUTE_RESOLVED => Self::RouteResolved,
            sys::RDMA_CM_EVENT_ADDR_ERROR => failed("resolve the peer's address"),
            sys::RDMA_CM_EVENT_ROUTE_ERROR => failed("find a route to the peer"),
            sys::RDMA_CM_EVENT_CONNECT_ERROR => failed("establish the connection"),
            sys::RDMA_CM_EVENT_UNREACHABLE => failed("reach the peer"),
            sys::RDMA_CM_EVENT_MULTICAST_ERROR => failed("be a member of the group"),
            sys::RDMA_CM_EVENT_DISCONNECTED => Self::Disconnected,
            sys::RDMA_CM_EVENT_DEVICE_REMOVAL => Self::DeviceRemoved,
            other => Self::Other(other),
        }
    }
}

fn rejection(status: i32) -> Error {
    let cause = match status {
        ..0 => return Error::os("connect", status),
        NO_LISTENER => {
            "nothing listens there; check the address and port, and start the peer".into()
        }
        REJECTED_BY_PROGRAM => "the peer's program declined it; see its log".into(),
        _ => format!(
            "InfiniBand reject reason {status}; check that both ends' MTU and RoCE version agree"
        ),
    };
    Error::new(ErrorKind::ConnectionRefused, format!("the connection was refused: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_of_minus_one_is_no_lack_of_permission() {
        let kind = |event, status, left_over| match CmEvent::without_data(event, status, left_over)
        {
            CmEvent::Failed(error) => error.kind(),
            other => panic!("{other:?}"),
        };
        let (connect, join) =
            (sys::RDMA_CM_EVENT_CONNECT_ERROR, sys::RDMA_CM_EVENT_MULTICAST_ERROR);
        assert_eq!([connect, join].map(|event| kind(event, -1, 0)), [ErrorKind::Other; 2]);
        assert_eq!(kind(join, -1, libc::EOPNOTSUPP), ErrorKind::Unsupported);
        assert_eq!(kind(sys::RDMA_CM_EVENT_ADDR_ERROR, -1, libc::ENODEV), ErrorKind::NoDevice);
        assert_eq!(kind(connect, -libc::EACCES, 0), ErrorKind::PermissionDenied);
    }
}
