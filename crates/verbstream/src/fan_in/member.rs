//! One peer, as the queue's source holds it.

use std::sync::Arc;
use std::task::{Context, Waker};

use verbstream_cq::{Branch, CompletionSource, Drained, Prefetch};

use crate::connection::JoinState;
use crate::recv::{AnySource, HeapQuota, MAX_TURN_RUN, Metadata, Pause, Peer, Replies, Run};
use crate::{Connection, Error, PeerId, Result, SendQueue};

/// Fewer runs than this cannot have made a member's buffers grow.
const RUNS_TO_GROW: u64 = 64;

pub(super) struct Member {
    pub(super) id: PeerId,
    pub(super) branch: Branch<AnySource>,
    pub(super) join_state: JoinState,
    pub(super) sender: SendQueue,
    metadata: Arc<Metadata>,
    waker: Waker,
    /// Drains in a row that found nothing.
    pub(super) quiet: u32,
    /// The number of the queue's last call or look that drained it.
    pub(super) drained_in: u64,
    /// That drain left messages behind.
    pub(super) has_more: bool,
    /// The messages that it may still be given in its turn.
    pub(super) deficit: usize,
    /// Its runs that the queue has had, and has given back.
    runs_in: u64,
    runs_back: u64,
    /// `runs_back` when it last shrank, and when it was last asked to.
    shrunk_at: u64,
    checked_at: u64,
    /// The number of the last release that had runs of its.
    pub(super) last_release: u64,
    /// How it stopped. It leaves once its runs are back.
    pub(super) outcome: Option<Result<()>>,
    /// The queue was dropped with runs of its, which may not have been answered.
    pub(super) was_abandoned: bool,
    /// `runs_in` at the last audit, and its arrivals when a caller last made room for more.
    audited_runs: u64,
    room_made_at: Option<(u64, u64)>,
}

impl Member {
    pub(super) fn new(id: PeerId, index: usize, connection: Connection) -> Self {
        let Connection { rx, tx, join_state, .. } = connection;
        let peer =
            Peer { id, index, replies: Replies::new(tx.clone(), join_state.membership.clone()) };
        Self {
            id,
            branch: Branch::new(rx.stream),
            sender: tx,
            metadata: Arc::new(Metadata { peer: Some(peer), ..Metadata::default() }),
            waker: Waker::from(join_state.membership.clone()),
            join_state,
            quiet: 0,
            drained_in: 0,
            has_more: false,
            deficit: 0,
            runs_in: 0,
            runs_back: 0,
            shrunk_at: 0,
            checked_at: 0,
            last_release: 0,
            outcome: None,
            was_abandoned: false,
            audited_runs: 0,
            room_made_at: None,
        }
    }

    pub(super) fn replies(&self) -> &Arc<Replies> {
        &self.metadata.peer.as_ref().expect("`new` gave it one").replies
    }

    /// Whether all that it sent was read and, as far as can be told, answered.
    pub(super) fn is_answered(&self) -> bool {
        !self.was_abandoned
            || self.sender.stats().messages >= self.join_state.membership.received().0
    }

    #[inline]
    pub(super) fn has_runs(&self) -> bool {
        self.runs_in > self.runs_back
    }

    /// Whether it has stopped, and was read and answered.
    #[inline]
    pub(super) fn is_done(&self) -> bool {
        let membership = &self.join_state.membership;
        let is_owed_answers = || membership.has_pause(Pause::Replies) && !membership.is_dismissed();
        !self.has_runs()
            && self.outcome.as_ref().is_some_and(|outcome| outcome.is_err() || !is_owed_answers())
    }

    /// Whether it may yet add to the messages that are waiting.
    pub(super) fn may_add(&self) -> bool {
        self.outcome.is_none() || (self.branch.is_paused() && self.has_runs())
    }

    /// Whether there is nothing to wait for: it has stopped, or is paused with a message in hand.
    #[inline]
    pub(super) fn is_held(&self) -> bool {
        self.outcome.is_some() || (self.branch.is_paused() && self.branch.queued() > 0)
    }

    /// Queues what has come, marked as its own. Returns whether more may wait.
    #[inline]
    pub(super) fn drain(
        &mut self,
        merged: &mut Prefetch<Run>,
        quota: &mut HeapQuota,
        least: usize,
    ) -> bool {
        let (paused, before, mut bytes) = (self.branch.is_paused(), self.branch.queued(), 0);
        let drained = self.branch.drain(merged, if paused { 1 } else { least }, |run| {
            match &mut run.metadata {
                None => run.metadata = Some(self.metadata.clone()),
                Some(own) => Arc::make_mut(own).peer.clone_from(&self.metadata.peer),
            }
            if !paused {
                quota.charge(run);
            }
            (self.runs_in, bytes) = (self.runs_in + 1, bytes + run.bytes(0..run.count()));
        });
        match self.branch.queued() - before {
            0 => self.quiet = self.quiet.saturating_add(1),
            messages => {
                self.quiet = 0;
                self.join_state.membership.count_received(messages, bytes);
            }
        }
        match drained {
            Ok(Drained::Ended) => self.outcome = Some(Ok(())),
            Ok(drained) => return drained == Drained::More && !paused,
            Err(error) => {
                let unwrapped = error.downcast().map(Error::from_queue);
                self.outcome = Some(Err(unwrapped.unwrap_or_else(Error::peer_lost)));
            }
        }
        false
    }

    /// Moves its oldest run to `merged`, and says how many messages that was.
    #[inline]
    pub(super) fn select(&mut self, merged: &mut Prefetch<Run>, quota: &mut HeapQuota) -> usize {
        self.branch.select(merged, |run| {
            let rest = run.split_empty(MAX_TURN_RUN)?;
            quota.charge(&rest);
            self.runs_in += 1;
            Some(rest)
        })
    }

    /// Queues a run again that was selected, and of which `skip` messages were handed over.
    pub(super) fn put_back(
        &mut self,
        merged: &mut Prefetch<Run>,
        quota: &mut HeapQuota,
        run: Run,
        skip: usize,
    ) {
        if skip == 0 {
            quota.refund(&run);
            return self.branch.put_back(merged, run);
        }
        self.branch.put_back(merged, run.copy_rest(skip));
        self.runs_in += 1;
        self.release(&mut std::iter::once(run), quota);
    }

    /// Only the runs of a peer that is not paused count towards what a caller may gather.
    pub(super) fn set_paused(
        &mut self,
        merged: &mut Prefetch<Run>,
        quota: &mut HeapQuota,
        paused: bool,
    ) {
        self.branch
            .items()
            .for_each(|run| if paused { quota.refund(run) } else { quota.charge(run) });
        self.branch.set_paused(merged, paused);
    }

    #[inline]
    pub(super) fn release(&mut self, runs: &mut impl Iterator<Item = Run>, quota: &mut HeapQuota) {
        let counted = runs.inspect(|run| {
            self.runs_back += 1;
            quota.refund(run);
        });
        self.branch.relay().release(&mut counted.filter(|run| !run.is_detached()));
    }

    /// Arms it, and returns whether it then had nothing, so that its waker will report what comes.
    pub(super) fn rest(&mut self) -> bool {
        self.is_held()
            || self.branch.relay().poll_notified(&mut Context::from_waker(&self.waker)).is_pending()
    }

    #[inline]
    pub(super) fn has_grown(&self) -> bool {
        self.runs_back > self.shrunk_at + RUNS_TO_GROW
    }

    /// Frees its spare memory unless it was read since the last call. Returns whether it was.
    pub(super) fn shrink_if_idle(&mut self) -> bool {
        let is_busy = std::mem::replace(&mut self.checked_at, self.runs_back) != self.runs_back;
        if !is_busy && !self.has_runs() {
            self.shrunk_at = self.runs_back;
            self.branch.shrink();
        }
        is_busy
    }

    fn arrivals(&self) -> (u64, u64) {
        (self.runs_in, self.join_state.membership.piece_bytes())
    }

    /// A caller who waits for more has freed its window.
    pub(super) fn note_room(&mut self) {
        self.room_made_at = Some(self.arrivals());
    }

    /// Whether the receiver has left it room to send since the last call.
    pub(super) fn had_room(&mut self) -> bool {
        let was_read = self.runs_back >= std::mem::replace(&mut self.audited_runs, self.runs_in);
        was_read || self.room_made_at == Some(self.arrivals())
    }
}
