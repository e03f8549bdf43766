//! Answers that found their peer's window full, and wait for it while that peer is paused.

use std::sync::{Arc, Mutex};

use super::membership::{Membership, Pause};
use crate::{Result, SendQueue, TrySendError, lock};

#[derive(Debug)]
pub(super) struct Replies {
    membership: Arc<Membership>,
    /// Oldest first. A task sends them for as long as the peer has [`Pause::Replies`], which changes
    /// only under this lock.
    backlog: Mutex<Vec<Vec<u8>>>,
}

impl Replies {
    pub(super) fn new(membership: Arc<Membership>) -> Self {
        Self { membership, backlog: Mutex::default() }
    }

    #[inline]
    pub(super) fn send(self: &Arc<Self>, sender: &SendQueue, answer: &[u8]) -> Result<()> {
        if !self.membership.has_pause(Pause::Replies) {
            match sender.try_send(answer) {
                Ok(()) => return Ok(()),
                Err(TrySendError::Failed(error)) => return Err(error),
                Err(TrySendError::Full) => {}
            }
        }
        self.defer(sender, answer)
    }

    /// Like `send` for each, in as few records as can be. It stops at the first failure.
    pub(super) fn send_all<'a>(
        self: &Arc<Self>,
        sender: &SendQueue,
        answers: impl Iterator<Item = &'a [u8]> + Clone,
    ) -> Result<()> {
        let is_held = self.membership.has_pause(Pause::Replies);
        let sent = if is_held { 0 } else { sender.try_send_some(answers.clone()) };
        answers.skip(sent).try_for_each(|answer| self.send(sender, answer))
    }

    #[cold]
    fn defer(self: &Arc<Self>, sender: &SendQueue, answer: &[u8]) -> Result<()> {
        sender.check(answer.len())?;
        let mut backlog = lock(&self.backlog);
        sender.start_backlog()?;
        backlog.push(answer.to_vec());
        if !self.membership.has_pause(Pause::Replies) {
            self.membership.set_pause(Pause::Replies, true);
            drop(backlog);
            sender.runtime().spawn(self.clone().send_backlog(sender.clone()));
        }
        Ok(())
    }

    async fn send_backlog(self: Arc<Self>, sender: SendQueue) {
        while let Some(answers) = self.take_backlog(&sender) {
            // A failure is the direction's, which later calls report.
            let _ = sender.send_batch(answers).await;
        }
    }

    /// Resumes the peer if there is none.
    fn take_backlog(&self, sender: &SendQueue) -> Option<Vec<Vec<u8>>> {
        let mut backlog = lock(&self.backlog);
        if backlog.is_empty() {
            sender.end_backlog();
            self.membership.set_pause(Pause::Replies, false);
            return None;
        }
        Some(std::mem::take(&mut *backlog))
    }
}
