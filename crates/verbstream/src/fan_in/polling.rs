//! Which members to drain. Busy ones are polled, and the others rest until their wakers are called.

use verbstream_cq::Prefetch;

use super::member::Member;
use super::members::Members;
use crate::recv::Run;

/// Empty drains after which a peer is armed and left alone. Arming costs its sender a system call,
/// and its own end a sleep, and this many looks cost about as much.
const QUIET_DRAINS: u32 = 256;

impl Members {
    /// Drains the active members, or only those with nothing queued. Returns whether more may wait.
    #[inline]
    pub(super) fn poll_active(&mut self, buffer: &mut Prefetch<Run>, only_empty: bool) -> bool {
        let (mut any_more, is_alone) = (false, self.active.len() == 1);
        for _ in 0..self.active.len() {
            let Some(index) = self.active.pop() else { break };
            // Among others, one that is quiet is left to its notification.

            let is_due = |member: &Member| {
                member.emptied_in != self.round
                    && !(only_empty && member.branch.queued() > 0)
                    && (is_alone || !member.can_rest_at_once())
            };
            if self.all.get(index).is_some_and(is_due) {
                any_more |= self.drain(index, buffer);
            }
            let Some(member) = self.all.get_mut(index) else { continue };
            // One that is alone stays, so that a receiver which only spins costs its sender no system call.
            let is_idle = !is_alone && (member.quiet >= QUIET_DRAINS || member.is_quiet());
            if !(member.is_held() || is_idle && member.rest()) {
                any_more |= is_idle;
                self.active.push(index);
            }
        }
        any_more
    }

    /// The only active member, if there is just one.
    #[inline]
    pub(super) fn lone_active(&mut self) -> Option<&mut Member> {
        let index = self.active.front().filter(|_| self.active.len() == 1)?;
        self.all
            .get_mut(index)
            .filter(|member| member.outcome.is_none() && !member.branch.is_paused())
    }

    pub(super) fn arm_active(&mut self) {
        for index in self.active.iter() {
            self.all.get_mut(index).into_iter().for_each(Member::arm);
        }
    }

    /// Lets every active member rest that can. Returns whether they all could.
    pub(super) fn rest_active(&mut self) -> bool {
        for _ in 0..self.active.len() {
            let Some(index) = self.active.pop() else { break };
            if self.all.get_mut(index).is_some_and(|member| !member.is_held() && !member.rest()) {
                self.active.push(index);
            }
        }
        self.active.len() == 0
    }
}
