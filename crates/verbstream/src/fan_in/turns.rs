//! Whose messages come next: a deficit round robin over the members that are not paused.

use std::collections::VecDeque;

use verbstream_cq::Prefetch;

use super::members::{Members, index_of};
use super::work_list::WorkList;
use crate::recv::{MAX_TURN_RUN, Run};

#[derive(Default)]
pub(super) struct Turns {
    /// The member and the count of the latest runs that were selected, oldest first.
    selected: VecDeque<(usize, usize)>,
    /// The members that are to be paused or resumed.
    pub(super) pausing: WorkList,
    /// A paused member has selected runs that are yet to go back to it.
    is_withdrawal_due: bool,
}

impl Turns {
    /// Selects one run of the member whose turn it is, or ends that turn. Says how many messages that
    /// was, unless no member has any.
    #[inline]
    pub(super) fn take(
        &mut self,
        members: &mut Members,
        buffer: &mut Prefetch<Run>,
    ) -> Option<usize> {
        let index = members.ready.front()?;
        let Some(member) = members.all.get_mut(index) else {
            return members.ready.pop().map(|_| 0);
        };
        if member.branch.front().is_some_and(|run| run.count().min(MAX_TURN_RUN) > member.deficit) {
            member.deficit += MAX_TURN_RUN;
        }
        let messages = member.select(buffer);
        member.deficit = member.deficit.saturating_sub(messages);
        self.selected.push_back((index, messages));
        if messages > 0
            && member.branch.queued() == 0
            && member.emptied_in != members.round
            && !member.is_quiet()
        {
            members.drain(index, buffer);
        }
        let member = &mut members.all[index];
        match member.branch.front() {
            Some(next) if next.count() <= member.deficit => {}
            Some(_) => {
                members.ready.pop();
                members.ready.push(index);
            }
            None => {
                members.ready.pop();
                member.deficit = 0;
            }
        }
        Some(messages)
    }

    /// Forgets the messages that were handed over.
    #[inline]
    pub(super) fn forget_read(&mut self, buffer: &Prefetch<Run>) {
        let (mut left, mut kept) = (buffer.selected(), 0);
        for (_, messages) in self.selected.iter_mut().rev() {
            if left == 0 {
                break;
            }
            *messages = left.min(*messages);
            (left, kept) = (left - *messages, kept + 1);
        }
        self.selected.drain(..self.selected.len() - kept);
    }

    /// Returns whether every pause is now in force. If the consumer still holds a run, its next call
    /// must come here again.
    #[cold]
    pub(super) fn apply_pauses(
        &mut self,
        members: &mut Members,
        buffer: &mut Prefetch<Run>,
    ) -> bool {
        while let Some(index) = self.pausing.pop() {
            let Some(member) = members.all.get_mut(index) else { continue };
            let paused = member.membership.is_paused();
            if paused != member.branch.is_paused() {
                member.branch.set_paused(buffer, paused);
                member.join_state.account.set_paused(paused);
                self.is_withdrawal_due |= paused;
                members.wake(index, buffer);
            }
        }
        if self.is_withdrawal_due {
            self.withdraw(members, buffer);
        }
        !self.is_withdrawal_due
    }

    /// Gives paused members their selected runs back, unless the consumer holds any run.
    fn withdraw(&mut self, members: &mut Members, buffer: &mut Prefetch<Run>) {
        self.forget_read(buffer);
        let is_paused =
            |index| members.all.get(index).is_some_and(|member| member.branch.is_paused());
        let hidden = self.selected.iter().filter(|turn| is_paused(turn.0)).map(|turn| turn.1).sum();
        let Some(runs) = buffer.withdraw(hidden, |run| is_paused(index_of(run))) else { return };
        self.selected.retain(|turn| !is_paused(turn.0));
        self.is_withdrawal_due = false;
        for (run, skip) in runs {
            members.all[index_of(&run)].put_back(buffer, run, skip);
        }
    }
}
