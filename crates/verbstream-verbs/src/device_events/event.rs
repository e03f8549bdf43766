//! What an asynchronous event says, copied out of the library.

#![allow(unsafe_code)]

use std::fmt;

use crate::Result;
use crate::key::Key;
use crate::sys::{self, Verbs};

/// Something that happened to a queue, a port or a device. Its text says what, and what to check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceEvent {
    /// The completion queue overran. It and its queue pairs are unusable.
    CompletionQueueError,
    /// The queue pair failed in a way that no completion could report.
    QueuePairFatal,
    /// The queue pair failed on an invalid request from the peer.
    QueuePairRequestError,
    /// The queue pair failed because the peer reached for memory that it has no right to.
    QueuePairAccessError,
    /// Data came before the connection was confirmed. Call
    /// [`CmId::notify_established`](crate::CmId::notify_established).
    CommunicationEstablished,
    /// A queue pair in the error state will take no more receives from its shared queue. It may
    /// come twice, and some drivers never send it.
    LastReceiveReached,
    /// The shared receive queue failed. It and its queue pairs are unusable.
    SharedQueueError,
    /// The link of this port went down.
    PortDown(u8),
    /// The link of this port came up.
    PortActive(u8),
    /// The addresses of this port changed.
    GidChanged(u8),
    /// The device failed or was removed. Outstanding work may never complete.
    DeviceFatal,
}

impl DeviceEvent {
    /// Whether the object that was subscribed to is now unusable.
    pub fn is_fatal(self) -> bool {
        matches!(
            self,
            Self::CompletionQueueError
                | Self::QueuePairFatal
                | Self::QueuePairRequestError
                | Self::QueuePairAccessError
                | Self::SharedQueueError
                | Self::DeviceFatal
        )
    }
}

impl fmt::Display for DeviceEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CompletionQueueError => "the completion queue overran; make it deeper",
            Self::QueuePairFatal => "the queue pair failed; see `dmesg` and reconnect",
            Self::QueuePairRequestError => {
                "the peer made an invalid request; check that both ends speak the same protocol"
            }
            Self::QueuePairAccessError => {
                "the peer reached for memory not exposed to it; check its key and range"
            }
            Self::CommunicationEstablished => "the first packet arrived",
            Self::LastReceiveReached => "the queue pair has finished with its shared receive queue",
            Self::SharedQueueError => {
                "the shared receive queue failed; see `dmesg` and listen again"
            }
            Self::PortDown(port) => return write!(f, "port {port} went down; check the link"),
            Self::PortActive(port) => return write!(f, "port {port} came up"),
            Self::GidChanged(port) => return write!(f, "the addresses of port {port} changed"),
            Self::DeviceFatal => "the device failed or was removed; see `dmesg` and `rdma link`",
        })
    }
}

/// An event, with the queue that it is about unless it concerns everyone.
pub(super) type Addressed = (DeviceEvent, Option<Key>);

/// Takes the next event of a kind that we report, acknowledging it and any before it.
///
/// # Safety
///
/// `context` is open.
pub(super) unsafe fn next(
    verbs: &Verbs,
    context: *mut sys::ibv_context,
) -> Result<Option<Addressed>> {
    let mut raw = sys::ibv_async_event::default();
    // SAFETY: the context is open, and `raw` is valid for writes.
    while sys::take_event("read a device event", || unsafe {
        (verbs.ibv_get_async_event)(context, &mut raw)
    })? {
        // SAFETY: the event is read before its one acknowledgement.
        let event = unsafe {
            let event = copy(&raw);
            (verbs.ibv_ack_async_event)(&mut raw);
            event
        };
        if event.is_some() {
            return Ok(event);
        }
    }
    Ok(None)
}

/// # Safety
///
/// `raw` came from the library and is not yet acknowledged, so what it names cannot be destroyed.
unsafe fn copy(raw: &sys::ibv_async_event) -> Option<Addressed> {
    // SAFETY: each of the four is called only for the event types that set its union member.
    let (cq, qp, srq, port) = unsafe {
        (
            || Some(Key::from_context((*raw.element.cq).cq_context)),
            || Some(Key::from_context((*raw.element.qp).qp_context)),
            || Some(Key::from_context((*raw.element.srq).srq_context)),
            || raw.element.port_num as u8,
        )
    };
    Some(match raw.event_type {
        sys::IBV_EVENT_CQ_ERR => (DeviceEvent::CompletionQueueError, cq()),
        sys::IBV_EVENT_QP_FATAL => (DeviceEvent::QueuePairFatal, qp()),
        sys::IBV_EVENT_QP_REQ_ERR => (DeviceEvent::QueuePairRequestError, qp()),
        sys::IBV_EVENT_QP_ACCESS_ERR => (DeviceEvent::QueuePairAccessError, qp()),
        sys::IBV_EVENT_COMM_EST => (DeviceEvent::CommunicationEstablished, qp()),
        sys::IBV_EVENT_QP_LAST_WQE_REACHED => (DeviceEvent::LastReceiveReached, qp()),
        sys::IBV_EVENT_SRQ_ERR => (DeviceEvent::SharedQueueError, srq()),
        sys::IBV_EVENT_PORT_ERR => (DeviceEvent::PortDown(port()), None),
        sys::IBV_EVENT_PORT_ACTIVE => (DeviceEvent::PortActive(port()), None),
        sys::IBV_EVENT_GID_CHANGE => (DeviceEvent::GidChanged(port()), None),
        sys::IBV_EVENT_DEVICE_FATAL => (DeviceEvent::DeviceFatal, None),
        _ => return None,
    })
}
