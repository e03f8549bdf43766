//! The source of a queue of many peers. Each drain reads the mail, and then polls the members.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use verbstream_cq::{CompletionSource, Drained, Prefetch, Room};

use super::mailbox::Mailbox;
use super::members::{Members, index_of};
use super::turns::Turns;
use crate::listener::ListenGuard;
use crate::recv::{MAX_TURN_RUN, Run};
use crate::{Config, Result};

/// Peers with nothing queued are looked at whenever a call is short, and after this many messages and
/// a turn for each peer that had some.
const MESSAGES_BETWEEN_LOOKS: usize = 2048;

pub(super) struct FanIn {
    members: Members,
    turns: Turns,
    messages_until_look: usize,
    /// Empty between drains.
    mailbox: Mailbox,
    /// Dropping it closes the listener, and so ends the queue's task.
    listen_guard: Option<ListenGuard>,
    listener_outcome: Option<Result<()>>,
    /// Once the queue is being dropped: the members whose runs went back last, and so unread.
    released_last: Vec<usize>,
    depth: usize,
    link_timeout: Duration,
}

impl FanIn {
    pub(super) fn new(config: &Config, listen_guard: ListenGuard, members: Members) -> Self {
        Self {
            members,
            turns: Turns::default(),
            messages_until_look: MESSAGES_BETWEEN_LOOKS,
            mailbox: Mailbox::default(),
            listen_guard: Some(listen_guard),
            listener_outcome: None,
            released_last: Vec::new(),
            depth: config.queue_depth,
            link_timeout: config.link_timeout,
        }
    }

    /// Acts on all but pauses, so the count of waiting messages never falls. Returns whether a
    /// member may have more.
    #[inline]
    fn take_mail(&mut self, buffer: &mut Prefetch<Run>) -> bool {
        self.members.shared.take(&mut self.mailbox) && self.read_mail(buffer)
    }

    fn read_mail(&mut self, buffer: &mut Prefetch<Run>) -> bool {
        let (Self { members, mailbox, .. }, mut more) = (&mut *self, false);
        for connection in mailbox.joining.drain(..) {
            mailbox.changed.push(members.join(connection));
        }
        while let Some(index) = self.mailbox.changed.pop() {
            let Some(member) = self.members.all.get(index) else { continue };
            if member.membership.is_paused() != member.branch.is_paused() {
                self.turns.pausing.push(index);
                self.members.shared.interrupt.store(true, Relaxed);
            }
            match member.membership.is_dismissed() {
                true => self.members.dismiss(index),
                false => self.mailbox.woken.push(index),
            }
        }
        while let Some(index) = self.mailbox.woken.pop() {
            more |= self.members.wake(index, buffer);
        }
        if std::mem::take(&mut self.mailbox.audit_due) {
            self.members.audit(buffer, self.link_timeout);
        }
        if std::mem::take(&mut self.mailbox.shrink_due) {
            self.members.shrink_idle();
        }
        if let Some(outcome) = self.mailbox.listener_outcome.take() {
            self.listener_outcome.get_or_insert(outcome);
        }
        more
    }

    /// Drains the resting members that have sent, without waiting for the runtime to wake them.
    fn poll_idle(&mut self, buffer: &mut Prefetch<Run>) -> bool {
        self.messages_until_look =
            MESSAGES_BETWEEN_LOOKS + MAX_TURN_RUN * self.members.ready.len().saturating_sub(1);
        if self.members.active.len() >= self.members.all.len() {
            return false;
        }
        self.members.idle_peers.look(|index| self.mailbox.woken.push(index));
        self.listen_guard
            .iter()
            .flat_map(|guard| &guard.shared_completions)
            .for_each(|refresh| refresh());
        self.read_mail(buffer) | self.take_mail(buffer)
    }
}

impl CompletionSource for FanIn {
    type Item = Run;

    fn drain(&mut self, buffer: &mut Prefetch<Run>) -> io::Result<Drained> {
        self.members.round += 1;
        // Acquires the mail that was posted with it.
        let is_interrupted = self.members.shared.interrupt.load(Acquire);
        let mut more = self.take_mail(buffer);
        if is_interrupted || self.turns.pausing.len() > 0 {
            let is_overdrawn = self.members.shared.budget.is_overdrawn();
            buffer.set_rationed(is_overdrawn);
            if self.turns.apply_pauses(&mut self.members, buffer) && !is_overdrawn {
                self.members.shared.end_interrupt();
            }
        }
        if buffer.is_short() {
            more |= self.members.poll_active(buffer, false);
        }
        if buffer.is_short() {
            more |= self.poll_idle(buffer);
        }
        if let Some(outcome) = &self.listener_outcome {
            buffer.set_complete(!self.members.any_may_add());
            if self.members.all.is_empty() {
                self.members.close();
                return Ok(outcome.clone().map(|()| Drained::Ended)?);
            }
        }
        let is_more_due = self.turns.pausing.len() > 0 || (more && !buffer.is_full());
        Ok(if is_more_due { Drained::More } else { Drained::Empty })
    }

    fn select(&mut self, buffer: &mut Prefetch<Run>, n: usize) {
        // What arrives meanwhile waits for a later call, so that this one ends.
        let n = n.min(buffer.len());
        self.turns.forget_read(buffer);
        while buffer.selected() < n {
            if self.messages_until_look == 0 {
                // A member that had nothing at the last drain may have sent since.
                self.members.round += 1;
                self.take_mail(buffer);
                self.members.poll_active(buffer, true);
                self.poll_idle(buffer);
            }
            let Some(messages) = self.turns.take(&mut self.members, buffer) else { break };
            self.messages_until_look = self.messages_until_look.saturating_sub(messages);
        }
        self.members.round += 1;
    }

    #[inline]
    fn exchange(&mut self, runs: &mut Vec<Run>) -> bool {
        let shared = &self.members.shared;
        if shared.has_mail() || shared.interrupt.load(Relaxed) || self.messages_until_look == 0 {
            return false;
        }
        let is_made = self.members.lone_active().is_some_and(|member| member.exchange(runs));
        self.messages_until_look -= usize::from(is_made);
        is_made
    }

    fn watch(&mut self) {
        self.members.lone_active().into_iter().for_each(|member| member.watch());
    }

    fn interrupt(&self) -> Option<Arc<AtomicBool>> {
        Some(self.members.shared.interrupt.clone())
    }

    fn arm(&mut self) -> io::Result<()> {
        self.members.arm_active();
        Ok(())
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self.members.rest_active() {
            true => self.members.shared.signal.poll_notified(cx).map(Ok),
            false => Poll::Ready(Ok(())),
        }
    }

    fn release(&mut self, runs: &mut dyn Iterator<Item = Run>) {
        if self.members.abandoned.is_none() {
            return self.members.release(runs);
        }
        self.released_last.clear();
        self.members.release(&mut runs.inspect(|run| self.released_last.push(index_of(run))));
    }

    fn make_room(&mut self, buffer: &mut Prefetch<Run>) -> Room {
        if self.members.shared.budget.awaits_reading() {
            return Room::Full;
        }
        let mut room = Room::Enough;
        while let Some(index) = self.members.filling.front() {
            let member = self.members.all.get_mut(index).filter(|member| !member.is_held());
            match member.map_or(Room::Enough, |member| member.make_room(buffer)) {
                Room::Enough => {}
                Room::Made => {
                    room = Room::Made;
                    self.members.activate(index);
                }
                _ => return Room::Full,
            }
            self.members.filling.pop();
        }
        room
    }

    fn capacity(&self) -> usize {
        self.depth
    }

    fn abandon(&mut self) {
        let with_runs = self.members.all.iter().filter(|(_, member)| member.has_runs());
        self.members.abandoned = Some(with_runs.map(|(index, _)| index).collect());
    }

    fn close(&mut self, unread: usize) {
        self.listen_guard = None;
        self.members.shared.take(&mut Mailbox::default());
        self.released_last.sort_unstable();
        for index in Vec::from_iter(self.members.all.iter().map(|(index, _)| index)) {
            self.members
                .leave(index, unread > 0 && self.released_last.binary_search(&index).is_ok());
        }
        self.members.close();
    }
}
