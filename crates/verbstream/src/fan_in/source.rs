//! The source of a queue of many peers.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use slab::Slab;
use verbstream_cq::{CompletionSource, Drained, Prefetch, Room};

use super::Peers;
use super::idle_peers::IdlePeers;
use super::mailbox::{FanInShared, Mailbox};
use super::member::Member;
use crate::listener::ListenGuard;
use crate::recv::{HeapQuota, Run};
use crate::{Config, Connection, Error, PeerId};

/// Empty drains after which a peer leaves the round. Arming costs its sender a system call, and
/// this many looks cost about as much.
const QUIET_DRAINS: u32 = 64;
/// Idle peers are looked at whenever the busy ones leave a call short, and after this many messages.
const MESSAGES_BETWEEN_LOOKS: usize = 4096;

pub(super) struct FanIn {
    members: Slab<Member>,
    /// The active members, in the order of their turns.
    round: VecDeque<usize>,
    idle_peers: IdlePeers,
    messages_since_look: usize,
    /// What the runs that are out would cost on the heap.
    quota: HeapQuota,
    releases: u64,
    spare_news: Mailbox,
    failure: Option<Error>,
    shared: Arc<FanInShared>,
    peers: Peers,
    /// Dropping it closes the listener, and so ends the queue's task.
    listen_guard: Option<ListenGuard>,
    depth: usize,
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
            round: VecDeque::new(),
            idle_peers: IdlePeers::default(),
            messages_since_look: 0,
            quota: HeapQuota::new(config.spill_limit),
            releases: 0,
            spare_news: Mailbox::default(),
            failure: None,
            shared,
            peers,
            listen_guard: Some(listen_guard),
            depth: config.queue_depth,
            link_timeout: config.link_timeout,
        }
    }

    #[inline]
    fn take_news(&mut self) {
        if !self.shared.take(&mut self.spare_news) {
            return;
        }
        let mut news = std::mem::take(&mut self.spare_news);
        news.woken.drain(..).for_each(|index| activate(&mut self.members, &mut self.round, index));
        news.joining.drain(..).for_each(|connection| self.join(connection));
        for peer in news.dismissed.drain(..) {
            self.stop_where(|member| (member.id == peer).then_some(Ok(())));
        }
        if std::mem::take(&mut news.audit_due) {
            self.audit();
        }
        self.failure = self.failure.take().or(news.failure.take());
        self.spare_news = news;
    }

    fn join(&mut self, mut connection: Connection) {
        let (peer, index) = (PeerId::next(), self.members.vacant_key());
        let join_state = &mut connection.join_state;
        self.shared.budget.open(peer, join_state.membership.clone());
        join_state.membership.join(peer, index, self.shared.clone());
        self.idle_peers.add(index, &mut join_state.watch);
        self.peers.add(peer, connection.peer_addr.take(), connection.tx.clone());
        self.members.insert(Member::new(peer, index, connection));
        activate(&mut self.members, &mut self.round, index);
    }

    /// Fails each peer that holds memory for a message which it has stopped sending.
    fn audit(&mut self) {
        let (shared, limit) = (self.shared.clone(), self.link_timeout);
        let what = "others waited for the memory of its large message, and no more of that came";
        self.stop_where(|member| {
            let silent = member.fails_audit(shared.budget.is_held_up_by(member.id));
            silent.then(|| Err(Error::timed_out(what, limit, "link_timeout")))
        });
    }

    fn stop_where(&mut self, mut verdict: impl FnMut(&mut Member) -> Option<Result<(), Error>>) {
        let stopped = self.members.iter_mut().filter_map(|(index, member)| {
            verdict(member).map(|outcome| member.stop(outcome)).map(|()| index)
        });
        for index in stopped.collect::<Vec<_>>() {
            // Its runs may be held by a caller who waits for the messages of others.
            self.shared.budget.close(self.members[index].id);
            self.leave_if_done(index);
        }
    }

    #[inline]
    fn leave_if_done(&mut self, index: usize) {
        let member = &self.members[index];
        if member.outcome.is_some() && member.runs_out == 0 {
            self.leave(index);
        }
    }

    #[cold]
    fn leave(&mut self, index: usize) {
        let mut member = self.members.remove(index);
        self.round.retain(|active| *active != index);
        self.idle_peers.remove(index, &member.join_state.watch);
        self.shared.budget.close(member.id);
        let (peer, fault) = (member.id, member.outcome.take().and_then(Result::err));
        drop(member);
        self.peers.remove(peer, fault);
        // A sleeper may have to hear of the listener's failure now.
        if self.failure.is_some() {
            self.shared.signal.notify();
        }
    }

    /// Gives the first `turns` members of the round a turn. Returns whether more may wait.
    #[inline]
    fn take_turns(&mut self, buffer: &mut Prefetch<Run>, turns: usize) -> bool {
        let (before, mut any_more) = (buffer.len(), false);
        for _ in 0..turns {
            if buffer.is_full() {
                any_more = true;
                break;
            }
            let Some(index) = self.round.pop_front() else { break };
            let member = &mut self.members[index];
            if member.outcome.is_none() {
                any_more |= member.drain(buffer, &mut self.quota);
            }
            // The last stays, so that a receiver which only spins costs its sender no system call.
            let is_idle = member.quiet >= QUIET_DRAINS && !self.round.is_empty();
            if member.outcome.is_some() || (is_idle && member.rest()) {
                member.active = false;
                self.leave_if_done(index);
            } else {
                any_more |= is_idle;
                self.round.push_back(index);
            }
        }
        self.messages_since_look += buffer.len() - before;
        any_more
    }

    /// Puts the idle members that have sent at the front of the round, and says how many they are.
    fn look(&mut self) -> usize {
        self.messages_since_look = 0;
        let known = self.round.len();
        if known == self.members.len() {
            return 0;
        }
        self.idle_peers.look(|index| activate(&mut self.members, &mut self.round, index));
        self.listen_guard
            .iter()
            .flat_map(|listen_guard| &listen_guard.shared_completions)
            .for_each(|refresh| refresh());
        self.take_news();
        let found = self.round.len().saturating_sub(known);
        self.round.rotate_right(found);
        found
    }
}

#[inline]
fn activate(members: &mut Slab<Member>, round: &mut VecDeque<usize>, index: usize) {
    if let Some(member) = members.get_mut(index).filter(|member| !member.active) {
        (member.active, member.quiet) = (true, 0);
        round.push_back(index);
    }
}

fn index_of(run: &Run) -> Option<usize> {
    run.peer().map(|peer| peer.index)
}

impl CompletionSource for FanIn {
    type Item = Run;

    fn drain(&mut self, buffer: &mut Prefetch<Run>) -> io::Result<Drained> {
        self.take_news();
        if self.messages_since_look >= MESSAGES_BETWEEN_LOOKS {
            self.look();
        }
        let mut more = self.take_turns(buffer, self.round.len());
        if buffer.is_short() {
            let found = self.look();
            more |= self.take_turns(buffer, found);
        }
        match &self.failure {
            Some(error) if self.members.is_empty() => {
                self.peers.close();
                Err(error.clone().into())
            }
            _ => Ok(if more { Drained::More } else { Drained::Empty }),
        }
    }

    /// Arms each active member, and looks at it once more.
    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let Some(&index) = self.round.front() {
            let member = &mut self.members[index];
            if !member.rest() {
                return Poll::Ready(Ok(()));
            }
            member.active = false;
            self.round.pop_front();
        }
        self.shared.signal.poll_notified(cx).map(Ok)
    }

    fn release(&mut self, runs: &mut dyn Iterator<Item = Run>) {
        self.releases += 1;
        let mut runs = runs.peekable();
        while let Some(index) = runs.peek().and_then(index_of) {
            let member = &mut self.members[index];
            member.relay.release(&mut std::iter::from_fn(|| {
                let run = runs.next_if(|run| index_of(run) == Some(index))?;
                member.runs_out -= 1;
                self.quota.refund(&run);
                Some(run)
            }));
            member.last_release = self.releases;
            if member.runs_out == 0 {
                member.note_room();
            }
            // It may have stopped for want of this room.
            activate(&mut self.members, &mut self.round, index);
            self.leave_if_done(index);
        }
    }

    fn make_room(&mut self, buffer: &mut Prefetch<Run>) -> Room {
        if self.quota.used() > self.quota.limit() || self.shared.budget.awaits_reading() {
            return Room::Full;
        }
        let mut room = Room::Enough;
        for (index, member) in self.members.iter_mut().filter(|(_, member)| member.runs_out > 0) {
            member.note_room();
            match member.relay.make_room(buffer) {
                Room::Enough => {}
                Room::Made => {
                    room = Room::Made;
                    if !std::mem::replace(&mut member.active, true) {
                        self.round.push_back(index);
                    }
                }
                _ => return Room::Full,
            }
        }
        room
    }

    fn capacity(&self) -> usize {
        self.depth
    }

    fn close(&mut self, unread: usize) {
        self.listen_guard = None;
        self.take_news();
        while let Some((index, member)) = self.members.iter_mut().next() {
            // What was unread went back in the last release.
            let lost = unread > 0 && member.last_release == self.releases;
            member.relay.close(lost.into());
            self.leave(index);
        }
        self.peers.close();
    }
}
