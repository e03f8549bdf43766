//! The source of a queue of many peers: which of them to drain, and whose messages come next.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use slab::Slab;
use verbstream_cq::{CompletionSource, Drained, Prefetch, Room};

use super::budget::STRIKES;
use super::idle_peers::IdlePeers;
use super::mailbox::{FanInShared, Mailbox};
use super::member::Member;
use super::peers::Peers;
use super::work_list::WorkList;
use crate::listener::ListenGuard;
use crate::recv::{HeapQuota, MAX_TURN_RUN, Run};
use crate::{Config, Connection, Error, PeerId, Result};

/// Empty drains after which a peer is armed and left alone. Arming costs its sender a system call,
/// and this many looks cost about as much.
const QUIET_DRAINS: u32 = 64;
/// Peers with nothing queued are looked at whenever a call is short, and after this many messages.
const MESSAGES_BETWEEN_LOOKS: usize = 2048;
/// A large message that grows by less than this a second has stalled. A guess, far below any link.
const LEAST_BYTES_PER_SECOND: f64 = 16.0 * 1024.0;

pub(super) struct FanIn {
    members: Slab<Member>,
    /// The members that are not armed, and so must be polled.
    active: WorkList,
    idle_peers: IdlePeers,
    /// The members with messages queued, in the order of their turns: a deficit round robin.
    ready: WorkList,
    /// The member and the count of the latest runs that were selected, oldest first.
    turns: VecDeque<(usize, usize)>,
    messages_since_look: usize,
    /// The members whose windows may have filled since a caller last made room.
    filling: WorkList,
    /// The members that are to be paused or resumed, and whether selected runs are yet to go back.
    pausing: WorkList,
    withdrawal_due: bool,
    /// The members that are to free their spare memory once they are idle.
    grown: WorkList,
    /// What the runs that are not paused would cost on the heap.
    quota: HeapQuota,
    calls: u64,
    releases: u64,
    is_dropped: bool,
    spare_mailbox: Mailbox,
    listener_outcome: Option<Result<()>>,
    /// The member that last showed that more may come, which spares a search.
    last_open: usize,
    shared: Arc<FanInShared>,
    peers: Peers,
    /// Dropping it closes the listener, and so ends the queue's task.
    listen_guard: Option<ListenGuard>,
    depth: usize,
    /// What a member may always have queued, so that it gets its turns while the queue is full.
    least_queued: usize,
    link_timeout: Duration,
}

impl FanIn {
    pub(super) fn new(
        config: &Config,
        listen_guard: ListenGuard,
        shared: Arc<FanInShared>,
        peers: Peers,
    ) -> Self {
        Self {
            members: Slab::new(),
            active: WorkList::default(),
            idle_peers: IdlePeers::default(),
            ready: WorkList::default(),
            turns: VecDeque::new(),
            messages_since_look: 0,
            filling: WorkList::default(),
            pausing: WorkList::default(),
            withdrawal_due: false,
            grown: WorkList::default(),
            quota: HeapQuota::new(config.spill_limit),
            calls: 0,
            releases: 0,
            is_dropped: false,
            spare_mailbox: Mailbox::default(),
            listener_outcome: None,
            last_open: 0,
            shared,
            peers,
            listen_guard: Some(listen_guard),
            depth: config.queue_depth,
            least_queued: config.prefetch.clamp(1, 2 * MAX_TURN_RUN),
            link_timeout: config.link_timeout,
        }
    }

    /// Acts on all but pauses, so the count of waiting messages never falls. Returns whether a
    /// member may have more.
    #[inline]
    fn take_mail(&mut self, buffer: &mut Prefetch<Run>) -> bool {
        self.shared.take(&mut self.spare_mailbox) && self.read_mail(buffer)
    }

    fn read_mail(&mut self, buffer: &mut Prefetch<Run>) -> bool {
        let (mut mailbox, mut more) = (std::mem::take(&mut self.spare_mailbox), false);
        for connection in mailbox.joining.drain(..) {
            mailbox.woken.push(self.join(connection));
        }
        while let Some(index) = mailbox.woken.pop() {
            let Some(member) = self.members.get(index) else { continue };
            let membership = &member.join_state.membership;
            if membership.is_paused() != member.branch.is_paused() {
                self.pausing.push(index);
                self.shared.interrupt.store(true, Relaxed);
            }
            match membership.is_dismissed() {
                true => self.stop(index, Ok(())),
                false => more |= self.wake(index, buffer),
            }
        }
        if std::mem::take(&mut mailbox.audit_due) {
            self.audit(buffer);
        }
        if std::mem::take(&mut mailbox.shrink_due) {
            self.shrink_idle();
        }
        self.listener_outcome = self.listener_outcome.take().or(mailbox.listener_outcome.take());
        self.spare_mailbox = mailbox;
        more
    }

    fn join(&mut self, mut connection: Connection) -> usize {
        let (peer, index) = (PeerId::next(), self.members.vacant_key());
        let join_state = &mut connection.join_state;
        self.shared.budget.open(peer, index, join_state.membership.clone());
        join_state.membership.join(peer, index, self.shared.clone());
        self.idle_peers.add(index, &mut join_state.watch);
        let info = connection.peer_info();
        let member = Member::new(peer, index, connection);
        self.peers.add(&member, info);
        self.members.insert(member)
    }

    #[cold]
    fn apply_pauses(&mut self, buffer: &mut Prefetch<Run>) {
        while let Some(index) = self.pausing.pop() {
            let Some(member) = self.members.get_mut(index) else { continue };
            let paused = member.join_state.membership.is_paused();
            if paused != member.branch.is_paused() {
                member.set_paused(buffer, &mut self.quota, paused);
                self.shared.budget.set_paused(member.id, paused);
                self.withdrawal_due |= paused;
                self.wake(index, buffer);
            }
        }
        if self.withdrawal_due {
            self.withdraw(buffer);
        }
        // Otherwise the consumer's own next call comes back here, with nothing in its hands.
        if !self.withdrawal_due {
            self.shared.end_interrupt();
        }
    }

    /// Gives paused members their selected runs back, unless the consumer holds any run.
    fn withdraw(&mut self, buffer: &mut Prefetch<Run>) {
        self.forget_read_turns(buffer);
        let is_paused =
            |index| self.members.get(index).is_some_and(|member| member.branch.is_paused());
        let hidden = self.turns.iter().filter(|turn| is_paused(turn.0)).map(|turn| turn.1).sum();
        let Some(runs) = buffer.withdraw(hidden, |run| is_paused(index_of(run))) else { return };
        self.turns.retain(|turn| !is_paused(turn.0));
        self.withdrawal_due = false;
        for (run, skip) in runs {
            self.members[index_of(&run)].put_back(buffer, &mut self.quota, run, skip);
        }
    }

    /// Leaves in `turns` only the messages that are not handed over yet.
    #[inline]
    fn forget_read_turns(&mut self, buffer: &Prefetch<Run>) {
        let (mut left, mut kept) = (buffer.selected(), 0);
        for (_, messages) in self.turns.iter_mut().rev() {
            if left == 0 {
                break;
            }
            *messages = left.min(*messages);
            (left, kept) = (left - *messages, kept + 1);
        }
        self.turns.drain(..self.turns.len() - kept);
    }

    /// Fails the peers that have stalled in a large message, if others wait because of them.
    #[cold]
    fn audit(&mut self, buffer: &mut Prefetch<Run>) {
        for index in self.shared.budget.holders() {
            // All of its window, since it has had room only once all of that is read.
            self.wake_for(index, buffer, usize::MAX);
        }
        let progress = (self.link_timeout / STRIKES).as_secs_f64() * LEAST_BYTES_PER_SECOND;
        let had_room = |index| self.members.get_mut(index).is_some_and(Member::had_room);
        for index in self.shared.budget.audit((progress as usize).max(1), had_room) {
            let what =
                "others waited for the memory of its large message, and no more of that came";
            self.members[index].sender.abort();
            self.stop(index, Err(Error::timed_out(what, self.link_timeout, "link_timeout")));
        }
    }

    #[cold]
    fn shrink_idle(&mut self) {
        for _ in 0..self.grown.len() {
            let Some(index) = self.grown.pop() else { break };
            if self.members.get_mut(index).is_some_and(Member::shrink_if_idle) {
                self.grown.push(index);
            }
        }
        self.shared.has_grown.store(self.grown.len() > 0, Relaxed);
    }

    /// Takes no more from a member. What is queued is still delivered.
    fn stop(&mut self, index: usize, outcome: Result<()>) {
        let member = &mut self.members[index];
        member.outcome.get_or_insert(outcome);
        // Its runs may be held by a caller who waits for the messages of others.
        self.shared.budget.close(member.id);
        self.leave_if_done(index);
    }

    #[inline]
    fn leave_if_done(&mut self, index: usize) {
        if self.members[index].is_done() && !self.is_dropped {
            self.leave(index);
        }
    }

    #[cold]
    fn leave(&mut self, index: usize) {
        let mut member = self.members.remove(index);
        self.idle_peers.remove(index, &member.join_state.watch);
        self.shared.budget.close(member.id);
        let (peer, outcome) = (member.id, member.outcome.take());
        let membership = &member.join_state.membership;
        let has_ended =
            outcome.as_ref().is_some_and(|outcome| outcome.is_ok() || membership.is_disconnected());
        if std::thread::panicking() {
            // A task that sends its answers may have the last handle, and knows of no panic.
            member.sender.finish_on_drop(false);
        } else if has_ended && member.is_answered() {
            member.sender.finish_on_drop(true);
        }
        // Our own abort may reach the source before the dismissal does.
        let fault = outcome.and_then(Result::err).filter(|_| !membership.is_dismissed());
        let fault = membership.eviction().or(fault);
        drop(member);
        self.peers.remove(peer, fault);
        // A sleeper may have to hear of the listener's outcome now.
        if self.listener_outcome.is_some() {
            self.shared.signal.notify();
        }
    }

    /// Drains one member, and leaves it among the active ones unless it has stopped.
    #[inline]
    fn wake(&mut self, index: usize, buffer: &mut Prefetch<Run>) -> bool {
        self.wake_for(index, buffer, self.least_queued)
    }

    #[inline]
    fn wake_for(&mut self, index: usize, buffer: &mut Prefetch<Run>, least: usize) -> bool {
        let Some(member) = self.members.get_mut(index) else { return false };
        member.quiet = 0;
        self.active.push(index);
        self.drain_member(index, buffer, least)
    }

    /// Queues `least` of its messages even if the queue is full. Returns whether it may have more.
    #[inline]
    fn drain_member(&mut self, index: usize, buffer: &mut Prefetch<Run>, least: usize) -> bool {
        let member = &mut self.members[index];
        let more = member.outcome.is_none() && member.drain(buffer, &mut self.quota, least);
        (member.drained_in, member.has_more) = (self.calls, more);
        if member.branch.queued() > 0 {
            self.ready.push(index);
        }
        if member.has_runs() {
            self.filling.push(index);
        } else {
            self.leave_if_done(index);
        }
        more
    }

    /// Drains the active members, or only those with nothing queued. Returns whether more may wait.
    #[inline]
    fn poll_active(&mut self, buffer: &mut Prefetch<Run>, only_empty: bool) -> bool {
        let mut any_more = false;
        for _ in 0..self.active.len() {
            let Some(index) = self.active.pop() else { break };
            let is_due = |member: &Member| {
                member.drained_in != self.calls && !(only_empty && member.branch.queued() > 0)
            };
            if self.members.get(index).is_some_and(is_due) {
                any_more |= self.drain_member(index, buffer, self.least_queued);
            }
            let Some(member) = self.members.get_mut(index) else { continue };
            // The last stays, so that a receiver which only spins costs its sender no system call.
            let is_idle = member.quiet >= QUIET_DRAINS && self.active.len() > 0;
            if !(member.is_held() || is_idle && member.rest()) {
                any_more |= is_idle;
                self.active.push(index);
            }
        }
        any_more
    }

    /// Drains the armed members that have sent, without waiting for the runtime to wake them.
    fn poll_idle(&mut self, buffer: &mut Prefetch<Run>) -> bool {
        self.messages_since_look = 0;
        if self.active.len() >= self.members.len() {
            return false;
        }
        self.idle_peers.look(|index| self.spare_mailbox.woken.push(index));
        self.listen_guard
            .iter()
            .flat_map(|guard| &guard.shared_completions)
            .for_each(|refresh| refresh());
        self.read_mail(buffer) | self.take_mail(buffer)
    }

    fn any_may_add(&mut self) -> bool {
        if self.members.get(self.last_open).is_some_and(Member::may_add) {
            return true;
        }
        let open = self.members.iter().find(|(_, member)| member.may_add());
        open.map(|(index, _)| self.last_open = index).is_some()
    }

    /// Gives the first member of `ready` one run, or ends its turn.
    #[inline]
    fn take_turn(&mut self, index: usize, buffer: &mut Prefetch<Run>) {
        let Some(member) = self.members.get_mut(index) else {
            self.ready.pop();
            return;
        };
        let next = member.branch.front().filter(|_| !member.branch.is_paused());
        let next = next.map(|run| run.count().min(MAX_TURN_RUN));
        if next.is_some_and(|next| next > member.deficit) {
            member.deficit += MAX_TURN_RUN;
        }
        let messages = member.select(buffer, &mut self.quota);
        member.deficit = member.deficit.saturating_sub(messages);
        self.turns.push_back((index, messages));
        self.messages_since_look += messages;
        let may_have_more = member.has_more || member.drained_in != self.calls;
        if messages > 0 && member.branch.queued() == 0 && may_have_more {
            self.drain_member(index, buffer, self.least_queued);
        }
        let member = &mut self.members[index];
        match member.branch.front().filter(|_| messages > 0) {
            Some(next) if next.count() <= member.deficit => {}
            Some(_) => {
                self.ready.pop();
                self.ready.push(index);
            }
            None => {
                self.ready.pop();
                member.deficit = 0;
            }
        }
    }
}

#[inline]
fn index_of(run: &Run) -> usize {
    run.peer().map_or(usize::MAX, |peer| peer.index)
}

impl CompletionSource for FanIn {
    type Item = Run;

    fn drain(&mut self, buffer: &mut Prefetch<Run>) -> io::Result<Drained> {
        self.calls += 1;
        // Acquires the mail that was posted with it.
        let is_interrupted = self.shared.interrupt.load(Acquire);
        let mut more = self.take_mail(buffer);
        if is_interrupted || self.pausing.len() > 0 {
            self.apply_pauses(buffer);
        }
        if buffer.is_short() {
            more |= self.poll_active(buffer, false);
        }
        if buffer.is_short() {
            more |= self.poll_idle(buffer);
        }
        if self.listener_outcome.is_some() {
            buffer.set_complete(!self.any_may_add());
        }
        match &self.listener_outcome {
            Some(outcome) if self.members.is_empty() => {
                self.peers.close();
                Ok(outcome.clone().map(|()| Drained::Ended)?)
            }
            _ if self.pausing.len() > 0 || (more && !buffer.is_full()) => Ok(Drained::More),
            _ => Ok(Drained::Empty),
        }
    }

    fn select(&mut self, buffer: &mut Prefetch<Run>, n: usize) {
        // What arrives meanwhile waits for a later call, so that this one ends.
        let n = n.min(buffer.len());
        self.forget_read_turns(buffer);
        while buffer.selected() < n {
            if self.messages_since_look >= MESSAGES_BETWEEN_LOOKS {
                // A member that had nothing at the last drain may have sent since.
                self.calls += 1;
                self.take_mail(buffer);
                self.poll_active(buffer, true);
                self.poll_idle(buffer);
            }
            let Some(index) = self.ready.front() else { break };
            self.take_turn(index, buffer);
        }
        self.calls += 1;
    }

    fn interrupt(&self) -> Option<Arc<AtomicBool>> {
        Some(self.shared.interrupt.clone())
    }

    /// Arms each active member, and looks at it once more.
    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let Some(index) = self.active.front() {
            if self.members.get_mut(index).is_some_and(|member| !member.rest()) {
                return Poll::Ready(Ok(()));
            }
            self.active.pop();
        }
        self.shared.signal.poll_notified(cx).map(Ok)
    }

    fn release(&mut self, runs: &mut dyn Iterator<Item = Run>) {
        self.releases += 1;
        let mut runs = runs.peekable();
        while let Some(index) = runs.peek().map(index_of) {
            let member = &mut self.members[index];
            let mut own = std::iter::from_fn(|| runs.next_if(|run| index_of(run) == index));
            member.release(&mut own, &mut self.quota);
            (member.last_release, member.quiet) = (self.releases, 0);
            if member.has_grown() {
                if self.grown.len() == 0 {
                    self.shared.has_grown.store(true, Relaxed);
                    self.shared.attention.notify_one();
                }
                self.grown.push(index);
            }
            // It may have stopped for want of this room.
            self.active.push(index);
            self.leave_if_done(index);
        }
    }

    fn make_room(&mut self, buffer: &mut Prefetch<Run>) -> Room {
        if self.quota.used() > self.quota.limit() || self.shared.budget.awaits_reading() {
            return Room::Full;
        }
        let mut room = Room::Enough;
        while let Some(index) = self.filling.front() {
            if let Some(member) = self.members.get_mut(index).filter(|member| !member.is_held()) {
                match member.branch.make_room(buffer) {
                    Room::Enough => {}
                    Room::Made => {
                        room = Room::Made;
                        self.active.push(index);
                    }
                    _ => return Room::Full,
                }
                member.note_room();
            }
            self.filling.pop();
        }
        room
    }

    fn capacity(&self) -> usize {
        self.depth
    }

    fn abandon(&mut self) {
        self.is_dropped = true;
        self.members.iter_mut().for_each(|(_, member)| member.was_abandoned = member.has_runs());
    }

    fn close(&mut self, unread: usize) {
        self.listen_guard = None;
        self.shared.take(&mut Mailbox::default());
        for index in Vec::from_iter(self.members.iter().map(|(index, _)| index)) {
            let member = &mut self.members[index];
            // What was unread went back in the last release, unless it was paused.
            let lost = member.has_runs() || (unread > 0 && member.last_release == self.releases);
            member.branch.relay().close(lost.into());
            member.outcome.take_if(|outcome| lost && outcome.is_ok());
            self.leave(index);
        }
        self.peers.close();
    }
}
