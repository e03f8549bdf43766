//! The peers whose messages a queue takes: joining, draining, and leaving.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use slab::Slab;
use verbstream_cq::Prefetch;

use super::idle_peers::IdlePeers;
use super::mailbox::FanInShared;
use super::member::Member;
use super::work_list::WorkList;
use crate::peers::Peers;
use crate::recv::{MAX_TURN_RUN, Run};
use crate::{Config, Connection, Error};

const STALLED_REASON: &str = "its large message had stalled, and others waited for its memory";

pub(super) struct Members {
    pub(super) all: Slab<Member>,
    pub(super) idle_peers: IdlePeers,
    /// Those that are not resting, and so must be polled.
    pub(super) active: WorkList,
    /// Those with messages queued, in the order of their turns.
    pub(super) ready: WorkList,
    /// Those whose windows may have filled since a caller last made room.
    pub(super) filling: WorkList,
    /// Those that are to free their spare memory once they are idle.
    grown: WorkList,
    /// Rises whenever every active member is due for another drain.
    pub(super) round: u64,
    /// What a member may always have queued, so that it gets its turns while the queue is full.
    least_queued: usize,
    /// The member that last showed that more may come, which spares a search.
    last_open: usize,
    /// Once the queue is being dropped: the members that had runs in it, which may be unanswered.
    pub(super) abandoned: Option<Vec<usize>>,
    pub(super) shared: Arc<FanInShared>,
    pub(super) peers: Peers,
}

#[inline]
pub(super) fn index_of(run: &Run) -> usize {
    run.peer().map_or(usize::MAX, |peer| peer.index)
}

impl Members {
    pub(super) fn new(config: &Config, shared: Arc<FanInShared>, peers: Peers) -> Self {
        let (all, idle_peers, active, ready, filling, grown) = Default::default();
        let least_queued = config.prefetch.clamp(1, 2 * MAX_TURN_RUN);
        Self {
            all,
            idle_peers,
            active,
            ready,
            filling,
            grown,
            round: 1,
            least_queued,
            last_open: 0,
            abandoned: None,
            shared,
            peers,
        }
    }

    /// No more events will come, so the queue's task ends.
    pub(super) fn close(&self) {
        self.peers.close();
        self.shared.attention.notify_one();
    }

    pub(super) fn join(&mut self, connection: Connection) -> usize {
        let index = self.all.vacant_key();
        let mut member = Member::new(index, connection, &self.shared);
        self.idle_peers.add(index, &mut member.join_state.watch);
        self.peers.add(member.peer.id, &member.membership);
        self.all.insert(member)
    }

    /// Drains one member, and leaves it among the active ones. Returns whether it may have more.
    #[inline]
    pub(super) fn wake(&mut self, index: usize, buffer: &mut Prefetch<Run>) -> bool {
        self.activate(index) && self.drain(index, buffer)
    }

    /// Returns whether there is such a member.
    #[inline]
    pub(super) fn activate(&mut self, index: usize) -> bool {
        let Some(member) = self.all.get_mut(index) else { return false };
        member.quiet = 0;
        member.stir();
        self.active.push(index);
        true
    }

    /// Returns whether it may have more.
    #[inline]
    pub(super) fn drain(&mut self, index: usize, buffer: &mut Prefetch<Run>) -> bool {
        self.drain_at_least(index, buffer, self.least_queued)
    }

    #[inline]
    fn drain_at_least(&mut self, index: usize, buffer: &mut Prefetch<Run>, least: usize) -> bool {
        let member = &mut self.all[index];
        let more = member.drain(buffer, least);
        member.emptied_in = if more { 0 } else { self.round };
        if member.branch.queued() > 0 {
            self.ready.push(index);
            self.filling.push(index);
        } else {
            self.leave_if_done(index);
        }
        more
    }

    pub(super) fn release(&mut self, runs: &mut dyn Iterator<Item = Run>) {
        let mut runs = runs.peekable();
        while let Some(index) = runs.peek().map(index_of) {
            let member = &mut self.all[index];
            let has_room = member
                .release(&mut std::iter::from_fn(|| runs.next_if(|run| index_of(run) == index)));
            if member.has_grown() {
                if self.grown.len() == 0 {
                    self.shared.has_grown.store(true, Relaxed);
                    self.shared.attention.notify_one();
                }
                self.grown.push(index);
            }
            if has_room {
                self.activate(index);
            }
            self.leave_if_done(index);
        }
    }

    pub(super) fn any_may_add(&mut self) -> bool {
        if self.all.get(self.last_open).is_some_and(Member::may_add) {
            return true;
        }
        let open = self.all.iter().find(|(_, member)| member.may_add());
        open.map(|(index, _)| self.last_open = index).is_some()
    }

    /// Passes on the turns of peers that are slow in a large message, and fails those that have
    /// stalled for `limit` if others still have to wait.
    #[cold]
    pub(super) fn audit(&mut self, buffer: &mut Prefetch<Run>, limit: Duration) {
        let has_turn = |(index, member): (usize, &Member)| {
            member.join_state.account.has_turn().then_some(index)
        };
        for index in Vec::from_iter(self.all.iter().filter_map(has_turn)) {
            // All of its window, since it has had room only once all of that is read.
            self.activate(index);
            self.drain_at_least(index, buffer, usize::MAX);
        }
        if !self.shared.budget.audit() {
            return;
        }
        for (_, member) in &mut self.all {
            let had_room = member.had_room();
            if member.join_state.account.has_stalled(had_room, limit) {
                let what =
                    "others waited for the memory of its large message, and no more of that came";
                member
                    .membership
                    .evict(STALLED_REASON, Error::timed_out(what, limit, "link_timeout"));
            }
        }
    }

    #[cold]
    pub(super) fn shrink_idle(&mut self) {
        for _ in 0..self.grown.len() {
            let Some(index) = self.grown.pop() else { break };
            if self.all.get_mut(index).is_some_and(Member::shrink_if_idle) {
                self.grown.push(index);
            }
        }
        self.shared.has_grown.store(self.grown.len() > 0, Relaxed);
    }

    /// Takes no more from a member. What is queued is still delivered.
    pub(super) fn dismiss(&mut self, index: usize) {
        let member = &mut self.all[index];
        member.outcome.get_or_insert(Ok(()));
        // Its runs may be held by a caller who waits for the messages of others.
        member.join_state.account.abandon();
        self.leave_if_done(index);
    }

    #[inline]
    fn leave_if_done(&mut self, index: usize) {
        if self.all[index].is_done() && self.abandoned.is_none() {
            self.leave(index, false);
        }
    }

    #[cold]
    pub(super) fn leave(&mut self, index: usize, has_unread: bool) {
        let mut member = self.all.remove(index);
        self.idle_peers.remove(index, &member.join_state.watch);
        member.close(has_unread);
        let Member { peer, membership, outcome, .. } = &mut member;
        membership.leave();
        let stats = membership.stats();
        let may_be_unanswered =
            self.abandoned.as_ref().is_some_and(|them| them.binary_search(&index).is_ok());
        let is_answered = !may_be_unanswered || stats.sent.messages >= stats.messages;
        if std::thread::panicking() {
            // A message that is kept elsewhere may have the last handle, and knows of no panic.
            peer.replies.sender.finish_on_drop(false);
        } else if is_answered
            && outcome.as_ref().is_some_and(|it| membership.may_finish(it.is_ok()))
        {
            peer.replies.sender.finish_on_drop(true);
        }
        // Our own abort may reach the source before the dismissal does.
        let fault = outcome.take().and_then(Result::err).filter(|_| !membership.is_dismissed());
        let (id, lifecycle, fault) =
            (peer.id, membership.lifecycle.clone(), peer.replies.eviction.get().cloned().or(fault));
        drop(member);
        self.peers.remove(id, lifecycle, fault);
        if self.all.is_empty() || !self.any_may_add() {
            // A sleeper may have to hear of the listener's outcome now.
            self.shared.signal.notify();
        }
    }
}
