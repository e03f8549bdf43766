//! Marks and close, the same on every transport.

use std::collections::VecDeque;

use crate::{Control, Gone, LoanStatus, MAX_CONTEXTS, PoolMessage, Violation};

/// What each end has told the other about stopping. What is still to be said has a bounded size.
#[derive(Debug, Default)]
pub struct Session {
    unsaid: Control,
    aborts: [Option<u32>; MAX_CONTEXTS],
    /// At most one for each granule.
    loans: VecDeque<(usize, LoanStatus)>,
    /// At most a request and an answer.
    pool_messages: Vec<PoolMessage>,
    /// Whether those four hold anything, since a link asks for each message.
    has_news: bool,
    ended: bool,
    end_acked: bool,
    gone: bool,
    peer_ended: bool,
    peer_gone: bool,
}

impl Session {
    /// Queues the end mark, once. Everything committed must be on its way.
    pub fn end(&mut self) {
        self.unsaid.end |= !std::mem::replace(&mut self.ended, true);
        self.has_news |= self.unsaid.end;
    }

    /// Queues the news that our receiver was dropped.
    pub fn drop_receiver(&mut self, gone: Gone) {
        (self.gone, self.has_news) = (true, true);
        self.unsaid.gone = Some(gone);
    }

    /// Queues the abort mark of a large message, in place of any older one of that context.
    pub fn abort(&mut self, context: usize, id: u32) {
        (self.aborts[context], self.has_news) = (Some(id), true);
    }

    /// Queues news of the peer's loan at granule `first`, in place of any older.
    pub fn report_loan(&mut self, first: usize, status: LoanStatus) {
        // It can send no more, and may hang up at any time.
        if self.peer_ended || self.gone {
            return;
        }
        match self.loans.iter_mut().rfind(|loan| loan.0 == first) {
            Some(loan) => loan.1 = status,
            None => self.loans.push_back((first, status)),
        }
        self.has_news = true;
    }

    /// Queues a request for the peer's pool, or the answer to its request. Each is said once.
    pub fn say_of_pool(&mut self, message: PoolMessage) {
        if !self.is_finished() {
            self.pool_messages.push(message);
            self.has_news = true;
        }
    }

    /// Takes the peer's message, and queues the acknowledgement of an end mark.
    pub fn receive(&mut self, control: &Control) -> Result<(), Violation> {
        if control.end_ack && (!self.ended || self.unsaid.end) {
            return Err(Violation("it acknowledged an end mark that was never sent"));
        }
        self.unsaid.end_ack |= control.end && !self.peer_ended;
        self.has_news |= self.unsaid.end_ack;
        self.peer_ended |= control.end;
        self.end_acked |= control.end_ack;
        self.peer_gone |= control.gone.is_some();
        Ok(())
    }

    /// Whether [`transmit`](Self::transmit) has something to say.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.has_news
    }

    /// The next message, which the caller must deliver. It is empty if there is no news.
    pub fn transmit(&mut self) -> Control {
        let control = match self.pool_messages.pop() {
            None => self.take_marks(),
            pool => Control { pool, ..Control::default() },
        };
        self.has_news = self.unsaid != Control::default()
            || !(self.loans.is_empty() && self.pool_messages.is_empty())
            || self.aborts.iter().any(Option::is_some);
        control
    }

    fn take_marks(&mut self) -> Control {
        let abort = self
            .aborts
            .iter_mut()
            .enumerate()
            .find_map(|(context, id)| Some((context, id.take()?)));
        let loans = [self.loans.pop_front(), self.loans.pop_front()];
        Control { abort, loans, ..std::mem::take(&mut self.unsaid) }
    }

    /// Whether the peer's end mark has come.
    #[inline]
    pub fn peer_ended(&self) -> bool {
        self.peer_ended
    }

    /// Whether the peer's receiver was dropped.
    #[inline]
    pub fn peer_gone(&self) -> bool {
        self.peer_gone
    }

    /// Whether both directions are over and everything was said, so the link can go.
    #[inline]
    pub fn is_finished(&self) -> bool {
        // A peer whose receiver is gone needs no end mark.
        let sending_over = self.end_acked || self.peer_gone;
        sending_over && (self.peer_ended || self.gone) && self.unsaid == Control::default()
    }
}
