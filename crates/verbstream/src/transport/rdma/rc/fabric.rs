//! The verbs objects of one connection, as the fabric of its link.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::task::{Context, Poll};

use verbstream_proto::{CONTROL_LEN, Link, PACKET_LEN, Violation};
use verbstream_verbs::raw::{self, SendRequest};
use verbstream_verbs::{
    Capacity, CmId, LockBudget, Memory, Opcode, ProtectionDomain, RemoteAddress, Status, Transport,
    WorkCompletion,
};

use super::loans::{Loans, can_fetch};
use super::queues::{OwnQueues, Queues};
use crate::config::Config;
use crate::connection::PeerPermit;
use crate::error::{Error, ErrorKind, Result};
use crate::link::{
    Body, Completion, Fabric, Packet, Proof, Request, SendContexts, SlotKeeper, Traits,
};
use crate::nic::{domain, post_error};
use crate::transport::rdma::one_sided::OneSided;
use crate::transport::rdma::requests::{is_one_sided, receive_request, slot_of};
use crate::transport::rdma::srq::{SharedReceives, SrqMember};

/// Covers a lone message of 240 bytes. Larger requests make every slot of the send queue larger.
const INLINE_SIZE: u32 = 256;
/// A few messages in a row do not wait for each other's round trips, and a stream still packs. A guess.
const CHAINS_IN_FLIGHT: usize = 3;
/// Polls of the completion queue between the drains of a spin: about 0.3 µs on a card. A guess.
const WATCH_POLLS: usize = 8;

/// A locked pool is taken whole, so those of a queue's peers are this part of what they all may have.
const POOLS_PER_QUEUE: usize = 4;
/// A smaller pool would hold few messages that the window does not. A guess.
const MIN_DEFAULT_POOL: usize = 4 << 20;

/// The queue pair comes before the regions, so that it stops using them before they go.
pub(super) struct RcFabric {
    /// Made on first use. Its windows must go before the queue pair.
    pub(super) one_sided: Option<Box<OneSided>>,
    pub(super) qp: raw::QueuePair,
    /// Its windows go before the queue pair too; see `drop`.
    pub(super) loans: Option<Box<Loans>>,
    /// The user asked for no pool, so one is locked only if the memory can be spared by then.
    pub(super) has_default_pool: bool,
    pub(super) queues: Queues,
    pub(super) domain: ProtectionDomain,
    slot_memory: Arc<Memory>,
    slot_len: usize,
    proof: Proof,
    peer_beacon: Option<RemoteAddress>,
}

impl RcFabric {
    /// Registers memory and posts every receive, so it blocks.
    pub(super) fn new(id: &CmId, config: &Config) -> Result<Self> {
        let device = id.device().map_err(Error::verbs)?;
        let domain = domain(&device, config)?;
        let own = Box::new(OwnQueues::new(&domain, config)?);
        let (queue, slots) = (own.completions.queue(), Link::slots(config.queue_depth));
        let capacity =
            Capacity::new(own.depths.total() as u32, slots as u32).inline_size(INLINE_SIZE);
        let qp = raw::QueuePair::new(id, &domain, queue, queue, capacity).map_err(Error::verbs)?;
        let mut fabric = Self::assemble(qp, Queues::Own(own), domain);
        // SAFETY: the slots are new.
        unsafe { fabric.post_receives(&Vec::from_iter(0..slots)) }?;
        Ok(fabric)
    }

    pub(super) fn sharing(id: &CmId, srq: Arc<SharedReceives>, ticket: PeerPermit) -> Result<Self> {
        let (qp, member) = SrqMember::join(srq, ticket, id)?;
        let domain = member.domain().clone();
        Ok(Self::assemble(qp, Queues::Shared(Box::new(member)), domain))
    }

    fn assemble(qp: raw::QueuePair, queues: Queues, domain: ProtectionDomain) -> Self {
        let (slot_memory, slot_len) = queues.slots();
        let (one_sided, proof, peer_beacon) = (None, Proof::Completion, None);
        Self {
            one_sided,
            qp,
            loans: None,
            has_default_pool: false,
            queues,
            domain,
            slot_memory,
            slot_len,
            proof,
            peer_beacon,
        }
    }

    /// The bytes of the pool that this end offers. It blocks.
    pub(super) fn offer_pool(&mut self, id: &CmId, config: &Config) -> Result<usize> {
        let mut len = config.hello().pool_len;
        if self.queues.member().is_some() {
            len = len.min(config.pools_limit() / POOLS_PER_QUEUE);
        }
        self.has_default_pool = config.has_default_pool();
        if self.has_default_pool {
            // There is one for each direction.
            len = len.min(1 << (LockBudget::now().spare() / 2).max(1).ilog2());
            len = if len >= MIN_DEFAULT_POOL { len } else { 0 };
        }
        Ok(if len > 0 && can_fetch(&self.domain, id).map_err(Error::verbs)? { len } else { 0 })
    }

    /// Once the queue pair is connected, chooses how to learn what has reached an iWARP peer.
    pub(super) fn choose_proof(&mut self, peer_beacon: RemoteAddress) -> Result<()> {
        if self.domain.device().transport() == Transport::Iwarp {
            if self.qp.control.initiator_depth().map_err(Error::verbs)? == 0 {
                let text = "on iWARP only a read shows what has arrived, and this connection allows none; use tcp://";
                return Err(Error::new(ErrorKind::Unsupported, text));
            }
            (self.peer_beacon, self.proof) = (Some(peer_beacon), Proof::Beacon);
        }
        Ok(())
    }
}

// SAFETY: the device writes a slot only while it is posted, and the keeper holds its memory.
unsafe impl Fabric for RcFabric {
    const CAN_PEEK: bool = true;

    fn traits(&self) -> Traits {
        Traits {
            send_depth: self.queues.depths().messages
                - self.loans.as_deref().map_or(0, |_| Loans::SLOTS),
            send_window: self.queues.send_window(),
            slots: self.slot_memory.len() / self.slot_len,
            proof: self.proof,
            // Only a completion returns a shared send buffer.
            signals_every_chain: self.queues.is_staged(),
            packets_per_post: 1,
            chains_in_flight: CHAINS_IN_FLIGHT,
            max_reply_len: Traits::SMALL_REPLY_LEN,
            has_locked_contexts: !self.queues.is_staged(),
        }
    }

    fn open_context(&mut self, index: usize) -> Result<Arc<Memory>> {
        self.queues.open_context(index, &self.domain)
    }

    #[inline]
    fn reserve(&mut self, id: u64) -> bool {
        match &mut self.queues {
            Queues::Own(_) => true,
            Queues::Shared(member) => member.reserve_buffer(id),
        }
    }

    #[inline]
    unsafe fn post<'a>(&mut self, requests: impl Iterator<Item = &'a Request>) -> Result<()> {
        let (queues, peer_beacon) = (&self.queues, self.peer_beacon);
        let chain = requests.map(|&Request { id, ref body, signalled }| {
            let request = match body {
                // SAFETY: the caller's promise.
                Body::Packet(packet) => unsafe { packet_request(queues, id, packet) },
                Body::Control { bytes, .. } => {
                    let (region, offset) = queues.control_buffer(Some(id));
                    let buffer = region.memory().as_ptr().wrapping_add(offset);
                    // SAFETY: it is inside the region, and the request that had it has completed.
                    unsafe { buffer.cast::<[u8; CONTROL_LEN]>().write(*bytes) };
                    SendRequest::new(id, region, offset, CONTROL_LEN).inline_if_small()
                }
                Body::LastWord { head, data } => {
                    let (region, offset) = queues.control_buffer(None);
                    // SAFETY: the caller's promise. Their buffer is inside the region, and used once.
                    let len = unsafe {
                        let bytes = [head, data.0.as_ref()].concat();
                        region.memory().as_ptr().add(offset).copy_from(bytes.as_ptr(), bytes.len());
                        bytes.len()
                    };
                    SendRequest::new(id, region, offset, len)
                }

                Body::Nothing => SendRequest::empty_write(id),
                Body::Read => {
                    let (from, into) = peer_beacon.zip(queues.beacon()).expect("it is iWARP");
                    return SendRequest::read(id, into, 0, 1, from).signalled(true);
                }
            };
            request.signalled(signalled)
        });
        // SAFETY: packets and buffers are reused only once their requests have completed, and the
        // regions outlive the queue pair.
        unsafe { self.qp.sends.post(chain) }.map(drop).map_err(post_error)
    }

    #[inline(always)]
    unsafe fn post_packet(&mut self, id: u64, packet: Packet, signalled: bool) -> Result<bool> {
        // SAFETY: as in `post`.
        let posted = unsafe {
            let request = packet_request(&self.queues, id, &packet);
            self.qp.sends.post_one(request.signalled(signalled))
        };
        posted.map(|_| false).map_err(post_error)
    }

    unsafe fn post_receives(&mut self, slots: &[usize]) -> Result<()> {
        match &mut self.queues {
            Queues::Own(own) => {
                let requests =
                    slots.iter().map(|&slot| receive_request(&own.slots, slot, PACKET_LEN));
                // SAFETY: the caller's promise, and the region outlives the queue pair.
                unsafe { self.qp.receives.post(requests) }.map(drop).map_err(post_error)
            }
            // SAFETY: the caller's promise.
            Queues::Shared(member) => unsafe { member.post_receives(slots, &mut self.qp.receives) },
        }
    }

    #[inline]
    fn poll(&mut self, mut take: impl FnMut(Completion<'_>)) -> Result<()> {
        let Self { one_sided, qp, loans, queues, slot_memory, slot_len, proof, .. } = self;
        let (is_iwarp, mut loans) = (*proof != Proof::Completion, loans.as_deref_mut());
        let mut take_one = |completion: &WorkCompletion| {
            let answered = || !is_iwarp || completion.opcode() == Some(Opcode::Read);
            let completion = match (slot_of(completion), one_sided.as_deref_mut()) {
                (slot, one_sided) if !completion.status().is_success() => {
                    let refusal = one_sided.and_then(|one_sided| one_sided.explain(completion));
                    let error = refusal.unwrap_or_else(|| failure(completion.status(), is_iwarp));
                    Completion::Failed { slot, error }
                }
                (Some(slot), _) if completion.opcode() == Some(Opcode::ReceiveWriteImmediate) => {
                    Completion::Immediate { slot, immediate: completion.immediate() }
                }
                (slot @ Some(_), _) if completion.byte_len() > *slot_len => {
                    let violation = Violation("a receive completed with more than its slot holds");
                    Completion::Failed { slot, error: Error::violation(violation) }
                }
                (Some(slot), _) => {
                    let start = slot_memory.as_ptr().wrapping_add(slot * *slot_len);
                    // SAFETY: the range is inside the slot, which the device has finished with.
                    let bytes = unsafe { std::slice::from_raw_parts(start, completion.byte_len()) };
                    Completion::Packet { slot, bytes }
                }
                (None, _) if Loans::owns(completion) => {
                    qp.sends.complete(completion);
                    loans.iter_mut().for_each(|loans| loans.complete(completion));
                    Completion::Other { answered: completion.opcode() == Some(Opcode::Read) }
                }
                (None, Some(one_sided)) if is_one_sided(completion) => {
                    one_sided.complete(completion, &mut qp.sends);
                    Completion::Other { answered: answered() }
                }
                (None, _) => {
                    qp.sends.complete(completion);
                    Completion::Sent { id: completion.id(), answered: answered() }
                }
            };
            match &mut loans {
                Some(loans) => loans.fetcher.pass(completion, &mut take),
                None => take(completion),
            }
            Ok(())
        };
        match queues {
            Queues::Own(own) => own.completions.drain(&mut take_one),
            Queues::Shared(member) => {
                member.drain(&mut take_one)?;
                // The link advances only after a completion, and an idle member has none.
                if member.is_squeezed() {
                    take(Completion::Other { answered: false });
                }
                Ok(())
            }
        }
    }

    fn watch(&mut self) {
        if let Queues::Own(own) = &mut self.queues {
            (0..WATCH_POLLS).find(|_| !own.completions.peek().is_empty());
        }
    }

    #[inline(always)]
    fn poll_lone(&mut self, take: impl FnOnce(usize, &[u8]) -> bool) -> bool {
        let Queues::Own(own) = &mut self.queues else { return false };
        if self.loans.as_deref().is_some_and(|loans| loans.fetcher.is_busy()) {
            return false;
        }
        let [completion] = own.completions.peek() else { return false };
        // Any other kind of completion has no bytes.
        let (Some(slot), len @ 1..=PACKET_LEN) = (slot_of(completion), completion.byte_len())
        else {
            return false;
        };
        let start = self.slot_memory.as_ptr().wrapping_add(slot * PACKET_LEN);
        // SAFETY: the range is inside the slot, which the device has finished with.
        let is_taken = take(slot, unsafe { std::slice::from_raw_parts(start, len) });
        if is_taken {
            own.completions.take_peeked();
        }
        is_taken
    }

    fn arm(&mut self) -> Result<()> {
        match &self.queues {
            Queues::Own(own) => own.completions.arm(),
            Queues::Shared(_) => Ok(()),
        }
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        match &self.queues {
            Queues::Own(own) => own.completions.poll_notified(cx),
            Queues::Shared(member) => member.poll_notified(cx).map(Ok),
        }
    }

    #[inline]
    fn advance(&mut self, link: &mut Link, contexts: &SendContexts) -> Result<()> {
        if let Queues::Shared(member) = &mut self.queues {
            member.balance(link, &mut self.qp.receives)?;
        }
        match &mut self.one_sided {
            Some(one_sided) => {
                one_sided.post(&mut self.qp.sends, link, contexts, self.peer_beacon)?
            }
            None => link.hold_data(false),
        }
        self.loans.as_deref_mut().map_or(Ok(()), |loans| loans.post(&mut self.qp.sends, link))
    }

    #[inline]
    fn is_busy(&self) -> bool {
        self.one_sided.as_deref().is_some_and(OneSided::is_busy)
            || self.loans.as_deref().is_some_and(Loans::is_busy)
    }

    fn shrink(&mut self, link: &mut Link) -> Result<()> {
        if self.queues.member().is_some() {
            link.shrink_allotment(0);
        }
        Ok(())
    }

    fn stop(&mut self) {
        self.one_sided.iter_mut().for_each(|one_sided| one_sided.fail(&self.qp.control));
    }

    fn slot_keeper(&mut self) -> Box<dyn SlotKeeper> {
        let mut keeper: Box<dyn SlotKeeper> = match &self.queues {
            Queues::Own(_) => Box::new(self.slot_memory.clone()),
            Queues::Shared(member) => member.slot_keeper(),
        };
        if let Some(loans) = self.loans.as_deref_mut() {
            // SAFETY: they have completed, and the link never saw them.
            unsafe { keeper.give_back(&loans.fetcher.abandon()) };
        }
        keeper
    }
}

impl Drop for RcFabric {
    /// Destroying a queue pair may discard its completions, and with them shared slots.
    fn drop(&mut self) {
        if let Some(member) = self.queues.member() {
            // If this fails, the device is gone and the shared queue with it.
            let _ = self.qp.control.fail();
            member.refresh();
        }
        if let Some(loans) = self.loans.as_deref_mut() {
            if loans.windows.is_busy() {
                let _ = self.qp.control.fail();
            }
            loans.windows = Default::default();
        }
    }
}

/// # Safety
///
/// `packet` is that of request `id`, which is not posted yet.
#[inline(always)]
unsafe fn packet_request<'a>(queues: &'a Queues, id: u64, packet: &Packet) -> SendRequest<'a> {
    match queues {
        Queues::Own(own) => {
            let region = own.contexts[packet.context].as_ref().expect("it was opened");
            SendRequest::new(id, region, packet.offset, packet.len).inline_if_small()
        }
        // SAFETY: the caller's promise.
        Queues::Shared(member) => unsafe { member.request(id, packet) },
    }
}

#[cold]
fn failure(status: Status, is_iwarp: bool) -> Error {
    // siw gives this to a request that TCP refuses.
    let is_reset = is_iwarp && status == Status::LOCAL_OPERATION;
    if is_reset || status.is_flushed() || status == Status::RETRIES_EXCEEDED {
        return Error::peer_lost(status);
    }
    let text =
        format!("the device failed a request: {status}; check both ends' logs, and connect again");
    Error::fatal(ErrorKind::Device, text)
}
