//! Finding the destination, and posting datagrams to it.
#![allow(unsafe_code)]

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use verbstream_verbs::raw::DatagramRequest;
use verbstream_verbs::{AddressHandle, Capacity, CmEvent, Destination, Memory, Participation};

use super::format::{Ports, decode_answer};
use super::queue_pair::{UdQueuePair, check_status};
use super::setup::{open, towards};
use crate::addr::HostPort;
use crate::blocking;
use crate::datagram::{self, CONTEXT_LEN, Datagram, Transmitter};
use crate::error::Error;
use crate::nic::SendRegions;
use crate::nic::post_error;
use crate::{Config, Result, SendQueue};

/// Datagrams in flight. A guess: enough that a completion's delay leaves a card with work.
const DEPTH: u32 = 128;
/// Larger requests make every slot of the send queue larger.
const INLINE_SIZE: u32 = 128;

pub(crate) async fn connect(config: &Config, endpoint: &HostPort) -> Result<SendQueue> {
    open(config, endpoint, |peer| connect_to(config, peer)).await
}

async fn connect_to(config: &Config, peer: SocketAddr) -> Result<SendQueue> {
    if peer.port() == 0 || peer.ip().is_unspecified() {
        return Err(datagram::wildcard_peer());
    }
    let cm = towards(config, peer).await?;
    let source = cm.id.local_addr().map_or(0, |local| local.port());
    let capacity = Capacity::new(DEPTH, 1).inline_size(INLINE_SIZE);
    let is_group = peer.ip().is_multicast();
    let settings = config.clone();
    let mut pair = blocking(move || {
        let mut pair = UdQueuePair::new(cm, capacity, &settings)?;
        if is_group {
            pair.join(peer.ip(), Participation::SendOnly)?;
        }
        Ok(pair)
    })
    .await?;
    let (destination, peer_limit) =
        if is_group { (pair.joined().await?, None) } else { look_up(&mut pair).await? };
    let destination =
        config.network.traffic_class.into_iter().fold(destination, Destination::traffic_class);
    let destination =
        config.network.service_level.into_iter().fold(destination, Destination::service_level);
    let max_len = pair.qp.sends.mtu().min(peer_limit.unwrap_or(usize::MAX));
    let transmitter = blocking(move || {
        let contexts = SendRegions::new(&pair.domain, CONTEXT_LEN)?;
        let handle = AddressHandle::new(&pair.domain, &destination).map_err(Error::verbs)?;
        let ports = Ports { source, destination: peer.port() }.encode();
        Ok(UdTransmitter { pair, handle, contexts, ports })
    });
    datagram::send_queue(transmitter.await?, max_len, config, None)
}

/// The receiver's queue pair, and the limit that it states.
async fn look_up(pair: &mut UdQueuePair) -> Result<(Destination, Option<usize>)> {
    pair.cm.id.look_up().map_err(Error::verbs)?;
    loop {
        let event = pair.cm.outcome().await?.map_err(Error::verbs)?;
        if let CmEvent::Found { destination, private_data } = event {
            return Ok((destination, decode_answer(&private_data)));
        }
    }
}

/// The queue pair comes first, so that it stops using the handle and the regions before they go.
struct UdTransmitter {
    pair: UdQueuePair,
    handle: AddressHandle,
    contexts: SendRegions,
    ports: u32,
}

// SAFETY: each context is a zeroed mapping of its own, of which the device reads only what is posted.
unsafe impl Transmitter for UdTransmitter {
    fn open_context(&mut self, index: usize) -> Result<Arc<Memory>> {
        self.contexts.open(index)
    }

    fn transmit<'a>(&mut self, datagrams: impl Iterator<Item = Datagram<'a>>) -> Result<usize> {
        let mut datagrams = datagrams.peekable();
        let requests = std::iter::from_fn(|| {
            let Datagram { context, offset, bytes, .. } = datagrams.next()?;
            let send = self.contexts.request(context, offset, bytes.len());
            // A chain that fills the queue is cut short, and its last request signalled for us.
            let send = send.signalled(datagrams.peek().is_none());
            Some(DatagramRequest::new(send, &self.handle).immediate(self.ports))
        });
        // SAFETY: blocks are reused only after `completed` has counted their datagrams, and the
        // regions and the handle outlive the queue pair.
        unsafe { self.pair.qp.sends.post(requests) }.map_err(post_error)
    }

    fn completed(&mut self) -> Result<usize> {
        let mut count = 0;
        self.pair.completions.drain(|completion| {
            check_status(completion.status())?;
            count += self.pair.qp.sends.complete(completion);
            Ok(())
        })?;
        Ok(count)
    }

    fn arm(&mut self) -> Result<()> {
        self.pair.completions.arm()
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        match self.pair.poll_fault(cx) {
            Poll::Ready(fault) => Poll::Ready(Err(fault)),
            Poll::Pending => self.pair.completions.poll_notified(cx),
        }
    }
}
