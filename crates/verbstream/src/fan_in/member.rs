//! One peer, as the queue's source holds it: a source, and the runs that were drained from it.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use verbstream_cq::internal::Branch;
use verbstream_cq::{CompletionSource, Drained, Prefetch, Room};

use super::mailbox::{Bell, FanInShared, Notice};
use crate::connection::JoinState;
use crate::driver::{Activity, Use};
use crate::peers::Membership;
use crate::recv::{AnySource, MAX_TURN_RUN, Metadata, Peer, Replies, Run};
use crate::{Connection, Error, PeerId, Result};

/// Fewer runs than this cannot have made a member's buffers grow.
const RUNS_TO_GROW: u64 = 64;

/// How far a member is on its way to being left alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Rest {
    Unarmed,
    Armed,
    /// It was seen empty since it was armed.
    Ready,
}

pub(super) struct Member {
    pub(super) peer: Peer,
    pub(super) membership: Arc<Membership>,
    pub(super) join_state: JoinState,
    source: AnySource,
    pub(super) branch: Branch<Run>,
    /// For each of its runs.
    metadata: Arc<Metadata>,
    /// How it stopped. It leaves once its runs are back.
    pub(super) outcome: Option<Result<()>>,
    waker: Waker,
    rest: Rest,
    is_stirred: bool,
    /// Drains in a row that found nothing.
    pub(super) quiet: u32,
    /// The last round of polling that drained it, unless that left messages behind.
    pub(super) emptied_in: u64,
    /// The messages that it may still be given in its turn.
    pub(super) deficit: usize,
    runs: RunCounts,
}

/// Running totals of a member's runs, and what they were at certain times.
#[derive(Default)]
struct RunCounts {
    drained: u64,
    released: u64,
    /// Of `drained`: at the last audit, and when a caller last made room for more.
    audited: u64,
    room_made: Option<u64>,
    /// Of `released`: when it last shrank.
    shrunk: u64,
    activity: Activity,
}

impl Member {
    pub(super) fn new(index: usize, connection: Connection, shared: &Arc<FanInShared>) -> Self {
        let Connection { rx, tx, join_state, peer: info, .. } = connection;
        let bell = |notice| Waker::from(Arc::new(Bell { shared: shared.clone(), index, notice }));
        let (peer, lifecycle) = (
            Peer { id: PeerId::next(), index, replies: Replies::new(tx) },
            &join_state.account.lifecycle,
        );
        lifecycle.observe(bell(Notice::Urgent));
        Self {
            membership: Membership::new(info, &peer.replies, lifecycle.clone()),
            metadata: Arc::new(Metadata { peer: Some(peer.clone()), ..Metadata::default() }),
            peer,
            join_state,
            source: rx.into_source(),
            branch: Branch::of::<AnySource>(),
            outcome: None,
            waker: bell(Notice::NextDrain),
            rest: Rest::Unarmed,
            is_stirred: false,
            quiet: 0,
            emptied_in: 0,
            deficit: 0,
            runs: RunCounts::default(),
        }
    }

    /// Whether the queue holds any run of its.
    #[inline]
    pub(super) fn has_runs(&self) -> bool {
        self.runs.drained > self.runs.released
    }

    /// Whether it has stopped, and was read and answered.
    #[inline]
    pub(super) fn is_done(&self) -> bool {
        let is_answered =
            |outcome: &Result<()>| outcome.is_err() || !self.membership.is_owed_answers();
        !self.has_runs() && self.outcome.as_ref().is_some_and(is_answered)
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

    /// Queues what has come, marked as its own, and `least` messages even if `merged` is full. Returns
    /// whether more may wait.
    #[inline]
    pub(super) fn drain(&mut self, merged: &mut Prefetch<Run>, least: usize) -> bool {
        if self.outcome.is_some() {
            return false;
        }
        self.is_stirred = false;
        let (paused, before, mut bytes) = (self.branch.is_paused(), self.branch.queued(), 0);
        let drained =
            self.branch.drain(&mut self.source, merged, if paused { 1 } else { least }, |run| {
                match &mut run.metadata {
                    None => run.metadata = Some(self.metadata.clone()),
                    Some(own) => Arc::make_mut(own).peer = Some(self.peer.clone()),
                }
                (self.runs.drained, bytes) =
                    (self.runs.drained + 1, bytes + run.bytes(0..run.count()));
            });
        match self.branch.queued() - before {
            0 => self.quiet = self.quiet.saturating_add(1),
            messages => {
                self.quiet = 0;
                self.membership.count_received(messages, bytes);
            }
        }
        match drained {
            Ok(Drained::Ended) => self.outcome = Some(Ok(())),
            Ok(Drained::More) => {
                self.stir();
                return !paused;
            }
            Ok(_) if self.rest == Rest::Armed => self.rest = Rest::Ready,
            Ok(_) => {}
            Err(error) => self.outcome = Some(Err(Error::from_source(error))),
        }
        false
    }

    /// See [`CompletionSource::exchange`]. `runs` hold none but its own.
    #[inline]
    pub(super) fn exchange(&mut self, runs: &mut Vec<Run>) -> bool {
        let metadata = runs
            .first_mut()
            .and_then(|run| run.metadata.take_if(|it| Arc::ptr_eq(it, &self.metadata)));
        let is_made = self.source.exchange(runs);
        let Some(run) = runs.first_mut().filter(|_| is_made || metadata.is_some()) else {
            return false;
        };
        let had_run = metadata.is_some();
        run.metadata = Some(metadata.unwrap_or_else(|| self.metadata.clone()));
        if is_made {
            (self.quiet, self.runs.drained) = (0, self.runs.drained + u64::from(!had_run));
            self.membership.count_received(1, run.bytes(0..1));
        }
        is_made
    }

    #[inline]
    pub(super) fn watch(&mut self) {
        self.source.watch();
    }

    /// Moves its oldest run to `merged`, and says how many messages that was.
    #[inline]
    pub(super) fn select(&mut self, merged: &mut Prefetch<Run>) -> usize {
        self.branch
            .select(merged, |run| run.split_empty(MAX_TURN_RUN).inspect(|_| self.runs.drained += 1))
    }

    /// Queues a run again that was selected, and of which `skip` messages were handed over.
    pub(super) fn put_back(&mut self, merged: &mut Prefetch<Run>, run: Run, skip: usize) {
        if skip == 0 {
            return self.branch.put_back(merged, run);
        }
        self.branch.put_back(merged, run.copy_rest(skip));
        self.runs.drained += 1;
        self.release(&mut std::iter::once(run));
    }

    /// Returns whether its source may have stopped for want of this room.
    #[inline]
    pub(super) fn release(&mut self, runs: &mut impl Iterator<Item = Run>) -> bool {
        let mut frees_heap = false;
        let counted = runs.inspect(|run| {
            self.runs.released += 1;
            frees_heap |= run.lease().is_none();
        });
        self.source.release(&mut counted.filter(|run| !run.is_detached()));
        frees_heap
    }

    /// It must be drained again before it rests.
    #[inline]
    pub(super) fn stir(&mut self) {
        self.is_stirred = true;
        if self.rest == Rest::Ready {
            self.rest = Rest::Armed;
        }
    }

    /// Whether it can rest at no cost to its peer, and with no further drain.
    #[inline]
    pub(super) fn is_quiet(&self) -> bool {
        self.source.is_quiet()
    }

    /// The same, and nothing has stirred it since its last drain.
    #[inline]
    pub(super) fn can_rest_at_once(&self) -> bool {
        !self.is_stirred && self.is_quiet()
    }

    pub(super) fn arm(&mut self) {
        if self.rest == Rest::Unarmed && self.outcome.is_none() {
            self.rest = if self.source.is_quiet() { Rest::Ready } else { Rest::Armed };
            self.source.arm().unwrap_or_else(|error| self.fail(error));
        }
    }

    /// Takes a step towards being left alone. Returns whether its waker will now report what comes; if
    /// not, it must be drained again.
    pub(super) fn rest(&mut self) -> bool {
        self.arm();
        if self.rest != Rest::Ready {
            return false;
        }
        match self.source.poll_notified(&mut Context::from_waker(&self.waker)) {
            Poll::Pending => return true,
            Poll::Ready(notified) => notified.unwrap_or_else(|error| self.fail(error)),
        }
        self.rest = Rest::Unarmed;
        false
    }

    #[cold]
    fn fail(&mut self, error: std::io::Error) {
        self.outcome = Some(Err(Error::from_source(error)));
        self.membership.lifecycle.announce();
    }

    /// See [`CompletionSource::make_room`].
    pub(super) fn make_room(&mut self, merged: &mut Prefetch<Run>) -> Room {
        let is_ours = |run: &Run| run.peer().is_some_and(|peer| peer.id == self.peer.id);
        self.runs.room_made = Some(self.runs.drained);
        self.branch.make_room(&mut self.source, merged, is_ours)
    }

    /// Whether the receiver has left it room to send since the last call.
    pub(super) fn had_room(&mut self) -> bool {
        let RunCounts { drained, released, audited, room_made, .. } = &mut self.runs;
        *released >= std::mem::replace(audited, *drained) || *room_made == Some(*drained)
    }

    #[inline]
    pub(super) fn has_grown(&self) -> bool {
        self.runs.released > self.runs.shrunk + RUNS_TO_GROW
    }

    /// Frees its spare memory unless it was read since the last call. Returns whether it was.
    pub(super) fn shrink_if_idle(&mut self) -> bool {
        let is_busy = self.runs.activity.judge(self.runs.released) == Use::Busy;
        if !is_busy && !self.has_runs() {
            self.runs.shrunk = self.runs.released;
            self.branch.shrink();
            self.source.shrink();
        }
        is_busy
    }

    /// Tells the peer that nobody receives any more, perhaps with messages `unread`.
    pub(super) fn close(&mut self, unread: bool) {
        let mut queued = Vec::from_iter(self.branch.take_all()).into_iter();
        let unread = unread || queued.len() > 0;
        self.release(&mut queued);
        self.source.close(unread.into());
        self.outcome.take_if(|outcome| unread && outcome.is_ok());
    }
}
