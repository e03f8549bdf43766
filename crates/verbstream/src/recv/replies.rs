//! The way back to one peer of a queue, which each of its messages holds.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use crate::send::Offered;
use crate::{Error, Result, SendQueue};

#[derive(Debug)]
pub(crate) struct Replies {
    pub(crate) sender: SendQueue,
    /// The direction ends with the last message, whoever else has a handle. Relaxed: the drop orders it.
    ends_direction: AtomicBool,
    /// Why the peer was aborted, unless the program did that.
    pub(crate) eviction: OnceLock<Error>,
}

impl Replies {
    pub(crate) fn new(sender: SendQueue) -> Arc<Self> {
        Arc::new(Self { sender, ends_direction: false.into(), eviction: OnceLock::new() })
    }

    pub(crate) fn end_direction_on_drop(&self) {
        self.ends_direction.store(true, Relaxed);
    }

    /// Aborts the peer, and tells it and the queue why.
    pub(crate) fn evict(&self, reason: &str, error: Error) {
        self.eviction.get_or_init(|| error.into_fatal());
        self.sender.abort_with(reason);
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        if *self.ends_direction.get_mut() {
            self.sender.direction().close();
        }
    }
}

/// The bytes of answers that are gathered before they are sent: one slot of a window.
const GATHERED_LEN: usize = 16 << 10;
/// A buffer that has grown beyond this goes with its answer, so that a thread keeps little.
const LONGEST_KEPT: usize = 1 << 20;

/// Gathers neighbouring answers to one peer, so that they share a record and a wake-up.
#[derive(Default)]
pub(super) struct Answers {
    /// For the program to write the next one to.
    pub(super) next: Vec<u8>,
    gathered: Vec<u8>,
    lens: Vec<usize>,
}

impl Answers {
    /// Empties `next`. It is sent by the time that one which `is_last` is.
    #[inline(always)]
    pub(super) fn take_next(&mut self, to: &Replies, is_last: bool) -> Result<()> {
        if !is_last
            && self.next.capacity() <= LONGEST_KEPT
            && self.gathered.len() + self.lens.len() + self.next.len() < GATHERED_LEN
        {
            self.gather();
            self.next.clear();
            return Ok(());
        }
        self.send_next(to, is_last)
    }

    #[inline(always)]
    fn gather(&mut self) {
        self.gathered.extend_from_slice(&self.next);
        self.lens.push(self.next.len());
    }

    fn send_next(&mut self, to: &Replies, is_last: bool) -> Result<()> {
        let is_alone = (is_last && self.lens.is_empty()) || self.next.len() > GATHERED_LEN;
        if !is_alone {
            self.gather();
        }

        let sent = if self.lens.is_empty() { Ok(()) } else { self.send_gathered(&to.sender) };
        let owner = (self.next.capacity() > LONGEST_KEPT)
            .then(|| Bytes::from(std::mem::take(&mut self.next)));
        let answer = Offered(owner.as_deref().unwrap_or(&self.next), owner.as_ref());
        let sent =
            sent.and_then(|()| if is_alone { to.sender.send_or_hold(answer) } else { Ok(()) });
        self.next.clear();
        sent
    }

    /// It stops at the first failure.
    fn send_gathered(&mut self, to: &SendQueue) -> Result<()> {
        let mut rest = &self.gathered[..];
        let answers = self.lens.iter().map(move |&len| rest.split_off(..len).unwrap_or_default());
        let at_once = to.try_send_some(answers.clone());
        let sent = match at_once == self.lens.len() {
            true => Ok(()),
            false => {
                answers.skip(at_once).try_for_each(|answer| to.send_or_hold(Offered(answer, None)))
            }
        };
        self.gathered.clear();
        self.lens.clear();
        sent
    }
}
