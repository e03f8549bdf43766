//! Finding the destination, and posting datagrams to it.
#![allow(unsafe_code)]

use std::any::Any;
use std::net::SocketAddr;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::{Context, Poll};

use verbstream_proto::MAX_CONTEXTS;
use verbstream_verbs::raw::{DatagramRequest, SendRequest};
use verbstream_verbs::{
    AddressHandle, Capacity, CmEvent, Destination, MemoryRegion, Participation, WorkCompletion,
};

use super::adapter::{Adapter, POLL_LEN, completion_error};
use super::format::{Ports, decode_answer};
use super::setup::{open, towards};
use crate::addr::Endpoint;
use crate::blocking;
use crate::datagram::{self, CONTEXT_LEN, Datagram, Transmitter};
use crate::rdma::{post_error, verbs_error};
use crate::{Config, Result, SendQueue};

/// Datagrams in flight. A guess: enough that a completion's delay leaves a card with work.
const DEPTH: u32 = 128;
/// Larger requests make every slot of the send queue larger.
const INLINE_SIZE: u32 = 128;

pub(crate) async fn connect(config: &Config, endpoint: &Endpoint) -> Result<SendQueue> {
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
    let mut adapter = blocking(move || {
        let mut adapter = Adapter::new(cm, capacity)?;
        if is_group {
            adapter.join(peer.ip(), Participation::SendOnly)?;
        }
        Ok(adapter)
    })
    .await?;
    let (destination, peer_limit) =
        if is_group { (adapter.joined().await?, None) } else { look_up(&mut adapter).await? };
    let max_len = adapter.qp.sends.mtu().min(peer_limit.unwrap_or(usize::MAX));
    let poster = blocking(move || {
        let mut contexts: [_; MAX_CONTEXTS] = Default::default();
        contexts[0] = Some(adapter.register(CONTEXT_LEN)?);
        let handle = AddressHandle::new(&adapter.domain, &destination).map_err(verbs_error)?;
        let ports = Ports { source, destination: peer.port() }.encode();
        let completions = [WorkCompletion::default(); POLL_LEN];
        Ok(Poster { adapter, handle, contexts, ports, completions })
    });
    datagram::send_queue(poster.await?, max_len, config)
}

/// The receiver's queue pair, and the limit that it states.
async fn look_up(adapter: &mut Adapter) -> Result<(Destination, Option<usize>)> {
    adapter.cm.id.look_up().map_err(verbs_error)?;
    loop {
        let event = adapter.cm.outcome().await?.map_err(verbs_error)?;
        if let CmEvent::Found { destination, private_data } = event {
            return Ok((destination, decode_answer(&private_data)));
        }
    }
}

/// The queue pair comes first, so that it stops using the handle and the regions before they go.
struct Poster {
    adapter: Adapter,
    handle: AddressHandle,
    contexts: [Option<MemoryRegion>; MAX_CONTEXTS],
    ports: u32,
    completions: [WorkCompletion; POLL_LEN],
}

// SAFETY: each context is a zeroed mapping of its own, of which the device reads only what is posted.
unsafe impl Transmitter for Poster {
    fn open_context(&mut self, index: usize) -> Result<(NonNull<u8>, Arc<dyn Any + Send + Sync>)> {
        // The first was registered while connecting, off the runtime's threads.
        let region = match &mut self.contexts[index] {
            Some(region) => region,
            place => place.insert(self.adapter.register(CONTEXT_LEN)?),
        };
        let memory = region.memory().clone();
        Ok((NonNull::new(memory.as_ptr()).expect("a mapping is not null"), memory))
    }

    fn transmit<'a>(&mut self, datagrams: impl Iterator<Item = Datagram<'a>>) -> Result<usize> {
        let inline_size = self.adapter.qp.control.capacity().inline_size as usize;
        let mut datagrams = datagrams.peekable();
        let requests = std::iter::from_fn(|| {
            let Datagram { context, offset, bytes, .. } = datagrams.next()?;
            let send = match &self.contexts[context] {
                Some(region) if bytes.len() > inline_size => {
                    SendRequest::new(0, region, offset, bytes.len())
                }
                _ => SendRequest::inline(0, bytes),
            };
            // A chain that fills the queue is cut short, and its last request signalled for us.
            let send = send.signalled(datagrams.peek().is_none());
            Some(DatagramRequest::new(send, &self.handle).immediate(self.ports))
        });
        // SAFETY: blocks are reused only after `completed` has counted their datagrams, and the
        // regions and the handle outlive the queue pair.
        unsafe { self.adapter.qp.sends.post(requests) }.map_err(post_error)
    }

    fn completed(&mut self) -> Result<usize> {
        let mut count = 0;
        loop {
            let completions = self.adapter.poll(&mut self.completions)?;
            for completion in completions {
                if !completion.status().is_success() {
                    return Err(completion_error(completion.status()));
                }
                count += self.adapter.qp.sends.complete(completion);
            }
            if completions.len() < POLL_LEN {
                return Ok(count);
            }
        }
    }

    fn arm(&mut self) -> Result<()> {
        self.adapter.arm()
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        match self.adapter.poll_fault(cx) {
            Poll::Ready(fault) => Poll::Ready(Err(fault)),
            Poll::Pending => self.adapter.poll_notified(cx),
        }
    }
}
