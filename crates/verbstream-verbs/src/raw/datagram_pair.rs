//! A queue pair for unreliable datagrams.

#![allow(unsafe_code)]

use std::net::IpAddr;
use std::sync::Arc;

use super::control::{OwnedQueuePair, QueuePairControl, Receives, Via};
use super::{PostError, ReceiveQueue, SendQueue, SendRequest};
use crate::{
    AddressHandle, Capacity, CmId, CompletionQueue, Error, ErrorKind, Membership, Participation,
    ProtectionDomain, Result, Transport, WorkCompletion, sys,
};

/// An unreliable-datagram queue pair. It is destroyed when its last part and its last
/// [`Membership`] are dropped.
///
/// A datagram that finds no receive is lost, and nobody is told. Each receive must hold the port's
/// MTU and the [header](crate::DatagramHeader), or a long datagram may fail the queue pair.
#[derive(Debug)]
pub struct DatagramPair {
    /// Posts sends.
    pub sends: DatagramSendQueue,
    /// Posts receives.
    pub receives: ReceiveQueue,
    /// Everything else.
    pub control: QueuePairControl,
}

impl DatagramPair {
    /// Creates the queue pair of `id`, which is [for datagrams](CmId::for_datagrams) and has a
    /// device. It can send and receive at once.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) on iWARP, and those of
    /// [`QueuePair::new`](super::QueuePair::new).
    pub fn new(
        id: &CmId,
        domain: &ProtectionDomain,
        send_completions: &CompletionQueue,
        receive_completions: &CompletionQueue,
        capacity: Capacity,
    ) -> Result<Self> {
        let device = id.device()?;
        if device.transport() == Transport::Iwarp {
            let text =
                format!("{} is iWARP, which has no datagrams; use connections", device.name());
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        let (mtu, receives) = (id.port()?.mtu, Receives::Datagrams(receive_completions));
        let owned =
            OwnedQueuePair::create(Via::Id(id), domain, send_completions, receives, capacity)?;
        let owned = Arc::new(owned);
        Ok(Self {
            sends: DatagramSendQueue { queue: SendQueue::new(Arc::clone(&owned)), mtu },
            receives: ReceiveQueue::new(Arc::clone(&owned)),
            control: QueuePairControl(owned),
        })
    }

    /// Starts joining a multicast `group`. Unless the result has its
    /// [`destination`](Membership::destination) already, the join is complete once
    /// [`CmEvent::Joined`](crate::CmEvent::Joined) has been taken from the id's channel.
    ///
    /// # Errors
    ///
    /// If `group` is not a multicast address, or the id is listening or has looked a receiver up.
    pub fn join(&self, group: IpAddr, participation: Participation) -> Result<Membership> {
        Membership::join(&self.control.0, group, participation)
    }
}

/// A request for [`DatagramSendQueue::post`].
#[derive(Clone, Copy, Debug)]
pub struct DatagramRequest<'a> {
    send: SendRequest<'a>,
    to: &'a AddressHandle,
    immediate: Option<u32>,
}

impl<'a> DatagramRequest<'a> {
    /// Makes one datagram of `send`, which is a plain or an inline send.
    #[inline]
    pub fn new(send: SendRequest<'a>, to: &'a AddressHandle) -> Self {
        Self { send, to, immediate: None }
    }

    /// Adds four bytes for the receiver's [completion](WorkCompletion::immediate), which do not
    /// count against the MTU.
    #[inline]
    #[must_use]
    pub fn immediate(mut self, value: u32) -> Self {
        self.immediate = Some(value);
        self
    }

    #[inline]
    fn to_raw(
        self,
        queue_pair: &OwnedQueuePair,
        mtu: u32,
        must_signal: bool,
    ) -> Result<(sys::ibv_send_wr, sys::ibv_sge)> {
        let (mut request, element) = self.send.to_raw(queue_pair, must_signal)?;
        if request.opcode != sys::IBV_WR_SEND {
            return Err(Error::invalid("a datagram can only be a send; use a connection for this"));
        }
        // A device may complete a longer one as a success, and send nothing.
        if element.length > mtu {
            return Err(Error::invalid(format!(
                "cannot send a datagram of {} bytes when the MTU is {mtu}; send them in pieces",
                element.length
            )));
        }
        if let Some(value) = self.immediate {
            request.opcode = sys::IBV_WR_SEND_WITH_IMM;
            request.__bindgen_anon_1.imm_data = value.to_be();
        }
        self.to.address(&mut request, &queue_pair.domain)?;
        Ok((request, element))
    }
}

/// The sending half of a [`DatagramPair`]. It counts slots as [`SendQueue`] does. A completion says
/// that the datagram has left, not that it has arrived.
#[derive(Debug)]
pub struct DatagramSendQueue {
    queue: SendQueue,
    mtu: u32,
}

impl DatagramSendQueue {
    /// The most bytes in a datagram: the port's MTU when the queue pair was made.
    pub fn mtu(&self) -> usize {
        self.mtu as usize
    }

    /// How many more requests fit.
    #[inline]
    pub fn free_slots(&self) -> usize {
        self.queue.free_slots()
    }

    /// Like [`SendQueue::post`]. A request above the [MTU](Self::mtu) is refused.
    ///
    /// # Safety
    ///
    /// As for [`SendQueue::post`]. A request's address handle must stay alive as long as its region.
    #[inline]
    pub unsafe fn post<'a>(
        &mut self,
        requests: impl IntoIterator<Item = DatagramRequest<'a>>,
    ) -> Result<usize, PostError> {
        let mtu = self.mtu;
        // SAFETY: the caller's promise, and the requests are borrowed for this call.
        unsafe {
            self.queue.post_as(requests, |request, queue_pair, must_signal| {
                request.to_raw(queue_pair, mtu, must_signal)
            })
        }
    }

    /// Like [`SendQueue::complete`].
    #[inline]
    pub fn complete(&mut self, completion: &WorkCompletion) -> usize {
        self.queue.complete(completion)
    }
}
