//! The sender's view of its loan window: the start of the pool, which the receiver has agreed to hold.

use verbstream_proto::PoolMessage;

use super::carrier::{Paging, Terms};

const UNLIMITED: usize = usize::MAX;

#[derive(Debug, Default)]
pub(super) struct LoanWindow {
    terms: Terms,
    len: usize,
    /// The request that is unanswered, and whether it has yet to be made.
    asked: Option<usize>,
    is_request_due: bool,
    /// The last was refused, so nobody waits for the answer to the next.
    is_refused: bool,
    /// After a refusal each message asks once, or a waiting one would ask without pause.
    may_ask_again: bool,
}

impl LoanWindow {
    pub(super) fn new(terms: Terms) -> Self {
        Self { terms, len: if terms.is_unlimited { UNLIMITED } else { 0 }, ..Self::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn is_refused(&self) -> bool {
        self.is_refused
    }

    pub(super) fn allow_request(&mut self) {
        self.may_ask_again = true;
    }

    /// Whether a loan may reach `end`, or `None` until the peer has said.
    pub(super) fn admits(&mut self, end: usize) -> Option<bool> {
        if end <= self.len {
            return Some(true);
        }
        if self.asked.is_none() && (!self.is_refused || std::mem::take(&mut self.may_ask_again)) {
            // A quarter more each time keeps the requests few, and leaves little unused.
            let least = if self.terms.paging == Paging::Locked {
                UNLIMITED
            } else {
                self.len + self.len / 4
            };
            self.ask(end.max(least).min(self.terms.pool_len));
        }
        self.is_refused.then_some(false)
    }

    /// Has the peer free what it holds for us. The caller has no loan under way, and the next waits for
    /// the answer. Returns `false` if a request is unanswered.
    pub(super) fn give_back(&mut self) -> bool {
        let is_free = self.asked.is_none();
        // We free shared pages ourselves.
        let is_needless =
            self.len == 0 || (self.len == UNLIMITED && self.terms.paging == Paging::Shared);
        if is_free && !is_needless {
            (self.len, self.is_refused) = (0, false);
            self.ask(0);
        }
        is_free
    }

    fn ask(&mut self, len: usize) {
        (self.asked, self.is_request_due) = (Some(len), true);
    }

    pub(super) fn take_request(&mut self) -> Option<usize> {
        self.asked.filter(|_| std::mem::take(&mut self.is_request_due))
    }

    pub(super) fn hear(&mut self, message: PoolMessage) {
        match message {
            PoolMessage::Answer(len) => {
                self.is_refused = self.asked.take().is_some_and(|asked| len < asked);
                self.len = self.len.max(len);
            }
            PoolMessage::Unlimited if self.asked != Some(0) => self.len = UNLIMITED,
            _ => {}
        }
    }
}
