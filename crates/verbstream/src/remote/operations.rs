//! Takes an operation from its checks to its end, by whatever way its connection has.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};

use futures_util::future::maybe_done;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::yield_now;
use verbstream_pages::Memory;
use verbstream_verbs::RemoteAddress;

use super::device::{RemoteDevice, SlowCall};
use super::work::{Outcome, Span, Verb, Work};
use super::{Buffer, BufferPool, Descriptor, direct, racy};
use crate::{Error, Result, lock};

/// The spans that one poll checks: some tens of microseconds.
const SPANS_PER_POLL: usize = 2048;

/// The sending direction of the connection.
pub(crate) trait MessageQueue: Send + Sync {
    /// Sends an empty message with that immediate data.
    fn send_immediate(&self, immediate: u32) -> SlowCall<'_, ()>;
}

pub(crate) struct Operations {
    pub(crate) device: Arc<dyn RemoteDevice>,
    queue: Arc<dyn MessageQueue>,
    runtime: Handle,
    /// Closes when the latest immediate data that follows its write has been sent, or never will be.
    last_immediate: Mutex<Option<oneshot::Receiver<()>>>,
    /// The latest descriptor that had parts, and where those start.
    parts: Mutex<Option<(Descriptor, Arc<[RemoteAddress]>)>>,
}

impl Operations {
    pub(super) fn new(
        device: Arc<dyn RemoteDevice>,
        queue: Arc<dyn MessageQueue>,
        runtime: Handle,
    ) -> Self {
        Self { device, queue, runtime, last_immediate: Mutex::default(), parts: Mutex::default() }
    }

    pub(super) async fn transfer(
        &self,
        verb: Verb,
        target: Descriptor,
        spans: &[Span],
        buffer: Buffer,
    ) -> Result<Buffer> {
        let (work, _) = self.perform(Work::new(verb, target, Some(buffer)), spans).await?;
        Ok(work.buffer.expect("the same work comes back"))
    }

    pub(super) async fn atomic(&self, verb: Verb, target: Descriptor, offset: u64) -> Result<u64> {
        Ok(self
            .perform(Work::new(verb, target, None), &[Span::new(offset, 0, size_of::<u64>())])
            .await?
            .1)
    }

    pub(super) async fn write_with_immediate(
        self: &Arc<Self>,
        to: Descriptor,
        span: Span,
        buffer: Buffer,
        immediate: u32,
    ) -> Result<Buffer> {
        if self.device.terms().takes_immediates {
            return self.transfer(Verb::Write(Some(immediate)), to, &[span], buffer).await;
        }
        let (this, writer) = (self.clone(), self.clone());
        let mut write = Box::pin(maybe_done(async move {
            writer.transfer(Verb::Write(None), to, &[span], buffer).await
        }));
        let _ = write.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        let ((mut reply, outcome), (turn, next_turn)) =
            (oneshot::channel(), oneshot::channel::<()>());
        let before = lock(&self.last_immediate).replace(next_turn);
        // A task, so that a caller which is not polled holds up none behind it.
        self.runtime.spawn(async move {
            let mut before = pin!(maybe_done(async { before?.await.ok() }));
            let send = async {
                write.as_mut().await;
                let buffer = write.as_mut().take_output().expect("it is done")?;
                before.as_mut().await;
                this.queue.send_immediate(immediate).await.map(|()| buffer)
            };
            let sent =
                tokio::select! { biased; () = reply.closed() => None, sent = send => Some(sent) };
            drop((write, this));
            let _ = sent.map(|sent| reply.send(sent));
            before.await;
            drop(turn);
        });
        outcome.await.unwrap_or_else(|_| Err(Error::runtime_gone()))
    }

    async fn perform(&self, mut work: Work, spans: &[Span]) -> Outcome {
        if let Some(list) = work.target.parts() {
            work.parts = Some(self.parts_of(work.target, list).await?);
        }
        work.spans.reserve_exact(spans.len());
        for (poll, spans) in spans.chunks(SPANS_PER_POLL).enumerate() {
            if poll > 0 {
                yield_now().await;
            }
            if let Err(error) = spans.iter().try_for_each(|&span| work.add(span)) {
                return self.device.check(&work).and(Err(error));
            }
        }
        if work.spans.is_empty() {
            tokio::task::coop::consume_budget().await;
            return self.device.check(&work).map(|()| (work, 0));
        }
        if let Some(mapping) = self.device.mapping(work.target.start) {
            self.device.check(&work)?;
            // What the mapping does not allow goes to the owner, which refuses it.
            if let Some(old) = mapping.perform(&mut work).await {
                return Ok((work, old));
            }
        }
        if work.verb == Verb::Read && self.device.terms().reads_need_landing {
            return Box::pin(self.read_by_landing(work)).await;
        }
        self.submit(work).await
    }

    /// If it is cancelled, what is not yet posted never is.
    async fn submit(&self, work: Work) -> Outcome {
        let (id, outcome) = self.device.submit(work)?;
        let withdrawal = Withdrawal { device: &*self.device, id };
        let outcome = outcome.await;
        std::mem::forget(withdrawal);
        outcome.unwrap_or_else(|_| Err(self.device.fault()))
    }

    /// A buffer of our own.
    async fn scratch(&self, len: usize, is_landing: bool) -> Result<Buffer> {
        let memory = Arc::new(Memory::new(len).map_err(Error::mapping)?);
        Ok(BufferPool::new(self.device.register(memory, is_landing).await?, len).acquire().await)
    }

    fn parts_of(&self, target: Descriptor, list: Descriptor) -> SlowCall<'_, Arc<[RemoteAddress]>> {
        Box::pin(async move {
            if let Some((_, parts)) =
                lock(&self.parts).clone().filter(|(known, _)| *known == target)
            {
                return Ok(parts);
            }
            let span = Span::new(0, 0, list.len as usize);
            let list = self
                .transfer(Verb::Read, list, &[span], self.scratch(span.len, false).await?)
                .await?;
            let parts = list
                .chunks(Descriptor::ENCODED_LEN)
                .map(|part| Ok(Descriptor::from_bytes(part)?.start));
            Ok(lock(&self.parts).insert((target, parts.collect::<Result<_>>()?)).1.clone())
        })
    }

    /// The peer may write to the memory that such a read fills, so it is not the user's buffer.
    async fn read_by_landing(&self, mut work: Work) -> Outcome {
        self.device.check(&work)?;
        let len = work.spans.iter().fold(0_usize, |sum, span| sum.saturating_add(span.len));
        let mut packed = Work::new(Verb::Read, work.target, Some(self.scratch(len, true).await?));
        let mut local = 0;
        for span in &work.spans {
            packed.spans.push(Span { local, ..*span });
            local += span.len;
        }
        packed.parts = work.parts.clone();
        let landing = self.submit(packed).await?.0.buffer.expect("the same work comes back");
        let mut landed = 0;
        while let Some(piece) = work.peek(direct::PIECE_LEN) {
            let buffer = work.buffer.as_mut().expect("a read has one");
            let start = piece.local - buffer.offset();
            racy::read(
                &landing.registration().memory,
                landed,
                &mut buffer[start..start + piece.len],
            )?;
            landed += piece.len;
            work.pass(piece);
            direct::pay_for(piece.len).await;
        }
        Ok((work, 0))
    }
}

/// Withdraws an operation whose future is dropped.
struct Withdrawal<'a> {
    device: &'a dyn RemoteDevice,
    id: u64,
}

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        self.device.withdraw(self.id);
    }
}
