//! Answers that found their peer's window full, and wait for it while that peer is paused.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::membership::{Membership, Pause};
use crate::{Error, Result, SendQueue, TrySendError, lock};

/// The way back to one peer, which each of its messages holds.
#[derive(Debug)]
pub(crate) struct Replies {
    pub(super) sender: SendQueue,
    membership: Arc<Membership>,
    /// The direction ends with the last message, whoever else has a handle. Relaxed: the drop orders it.
    ends_direction: AtomicBool,
    /// Oldest first. A task sends them for as long as the peer has [`Pause::Replies`], which changes
    /// only under this lock.
    backlog: Mutex<Vec<Vec<u8>>>,
}

impl Replies {
    pub(crate) fn new(sender: SendQueue, membership: Arc<Membership>) -> Arc<Self> {
        Arc::new(Self {
            sender,
            membership,
            ends_direction: false.into(),
            backlog: Mutex::default(),
        })
    }

    pub(crate) fn end_direction_on_drop(&self) {
        self.ends_direction.store(true, Relaxed);
    }

    /// Aborts the peer, and tells it and the queue why.
    pub(super) fn evict(&self, reason: &str, error: Error) {
        self.membership.evict(error);
        self.sender.abort_with(reason);
    }

    #[inline]
    pub(super) fn send(self: &Arc<Self>, answer: &[u8]) -> Result<()> {
        if !self.membership.has_pause(Pause::Replies) {
            match self.sender.try_send(answer) {
                Ok(()) => return Ok(()),
                Err(TrySendError::Failed(error)) => return Err(error),
                Err(TrySendError::Full) => {}
            }
        }
        self.defer(answer)
    }

    /// Like `send` for each, in as few records as can be. It stops at the first failure.
    pub(super) fn send_all<'a>(
        self: &Arc<Self>,
        answers: impl Iterator<Item = &'a [u8]> + Clone,
    ) -> Result<()> {
        let is_held = self.membership.has_pause(Pause::Replies);
        let sent = if is_held { 0 } else { self.sender.try_send_some(answers.clone()) };
        answers.skip(sent).try_for_each(|answer| self.send(answer))
    }

    #[cold]
    fn defer(self: &Arc<Self>, answer: &[u8]) -> Result<()> {
        self.sender.check(answer.len())?;
        let mut backlog = lock(&self.backlog);
        self.sender.start_backlog()?;
        backlog.push(answer.to_vec());
        if !self.membership.has_pause(Pause::Replies) {
            self.membership.set_pause(Pause::Replies, true);
            drop(backlog);
            self.sender.runtime().spawn(self.clone().send_backlog());
        }
        Ok(())
    }

    async fn send_backlog(self: Arc<Self>) {
        while let Some(answers) = self.take_backlog() {
            // A failure is the direction's, which later calls report.
            let _ = self.sender.send_batch(answers).await;
        }
    }

    /// Resumes the peer if there is none.
    fn take_backlog(&self) -> Option<Vec<Vec<u8>>> {
        let mut backlog = lock(&self.backlog);
        if backlog.is_empty() {
            self.sender.end_backlog();
            self.membership.set_pause(Pause::Replies, false);
            return None;
        }
        Some(std::mem::take(&mut *backlog))
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        if *self.ends_direction.get_mut() {
            self.sender.direction().close();
        }
    }
}
