//! Marks and close, the same on every transport.

use std::collections::VecDeque;
use std::mem::discriminant;

use crate::{Control, Ending, Gone, LoanReport, MAX_CONTEXTS, PoolMessage, Violation};

/// What each end has told the other about stopping. What is still to be said has a bounded size.
#[derive(Debug, Default)]
pub struct Session {
    unsaid: Control,
    aborts: [Option<u32>; MAX_CONTEXTS],
    /// At most one for each granule.
    loans: VecDeque<LoanReport>,
    /// At most one of each kind.
    pool_messages: Vec<PoolMessage>,
    /// Whether those four hold anything, since a link asks for each message.
    has_news: bool,
    /// The messages that have come.
    heard: u64,
    ended: bool,
    end_acked: bool,
    gone: bool,
    /// We have asked for the peer's end mark.
    has_stopped_peer: bool,
    peer_ending: Option<Ending>,
    peer_gone: bool,
    /// The reason of our abort, with its padding.
    reason: Option<Box<[u8]>>,
}

impl Session {
    /// Queues the end mark, once. Everything committed must be on its way.
    pub fn end(&mut self, ending: Ending) {
        if !std::mem::replace(&mut self.ended, true) && self.reason.is_none() {
            (self.unsaid.end, self.has_news) = (Some(ending), true);
        }
    }

    /// Queues the request that the peer accept no more messages, and send its end mark.
    pub fn stop_peer(&mut self) {
        self.unsaid.stop |=
            self.is_receiving() && !std::mem::replace(&mut self.has_stopped_peer, true);
        self.has_news |= self.unsaid.stop;
    }

    /// Queues the request for an answer, which shows that the peer's program runs.
    pub fn ping(&mut self) {
        if self.reason.is_none() {
            (self.unsaid.ping, self.has_news) = (true, true);
        }
    }

    /// How many messages have come.
    pub fn heard(&self) -> u64 {
        self.heard
    }

    /// Queues our last word, with as much of `reason` as fits. No data follows it.
    pub fn abort_with(&mut self, reason: &str) {
        let len = (0..=u8::MAX).rfind(|&len| reason.is_char_boundary(len.into())).unwrap_or(0);
        let mut padded = reason.as_bytes()[..len.into()].to_vec();
        padded.resize(padded.len().next_multiple_of(8), 0);
        self.unsaid = Control { reason_len: Some(len), ..Control::default() };
        (self.reason, self.peer_gone, self.has_news) = (Some(padded.into()), true, true);
        self.pool_messages.clear();
    }

    /// The bytes that follow our last word.
    pub fn reason(&self) -> &[u8] {
        self.reason.as_deref().unwrap_or_default()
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

    /// Queues news of one loan of the peer's, in place of any older.
    pub fn report_loan(&mut self, report: LoanReport) {
        // It can send no more, and may hang up at any time.
        if !self.is_receiving() {
            return;
        }
        match self.loans.iter_mut().rfind(|loan| loan.first == report.first) {
            Some(loan) => *loan = report,
            None => self.loans.push_back(report),
        }
        self.has_news = true;
    }

    /// Queues `message`, in place of an older one of its kind.
    pub fn say_of_pool(&mut self, message: PoolMessage) {
        let is_wanted = match message {
            PoolMessage::Request(_) => !self.ended && !self.peer_gone,
            _ => self.is_receiving() && self.reason.is_none(),
        };
        if is_wanted {
            self.pool_messages.retain(|older| discriminant(older) != discriminant(&message));
            self.pool_messages.push(message);
            self.has_news = true;
        }
    }

    /// Takes the peer's message, and queues the acknowledgement of an end mark.
    pub fn receive(&mut self, control: &Control) -> Result<(), Violation> {
        if control.end_ack && (!self.ended || self.unsaid.end.is_some()) {
            return Err(Violation("it acknowledged an end mark that was never sent"));
        }
        self.unsaid.end_ack |= control.end.is_some() && !self.peer_ended();
        self.has_news |= self.unsaid.end_ack || control.ping;
        self.heard += 1;
        self.peer_ending = self.peer_ending.or(control.end);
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
        let loans = [self.take_report(), abort.is_none().then(|| self.take_report()).flatten()];
        Control { abort, loans, ..std::mem::take(&mut self.unsaid) }
    }

    fn take_report(&mut self) -> Option<LoanReport> {
        let mut report = self.loans.pop_front()?;
        while let Some(next) =
            self.loans.front().filter(|it| (it.first, it.status) == (report.end, report.status))
        {
            report.end = next.end;
            self.loans.pop_front();
        }
        Some(report)
    }

    /// Whether the peer's end mark has come.
    #[inline]
    pub fn peer_ended(&self) -> bool {
        self.peer_ending.is_some()
    }

    /// What that mark said.
    pub fn peer_ending(&self) -> Option<Ending> {
        self.peer_ending
    }

    /// Whether messages may still come, and a receiver wants them.
    #[inline]
    pub fn is_receiving(&self) -> bool {
        !self.peer_ended() && !self.gone
    }

    /// Whether the end mark that we asked for has yet to come.
    pub fn awaits_peer_end(&self) -> bool {
        self.has_stopped_peer && self.is_receiving()
    }

    /// Whether our end mark is queued or sent.
    pub fn has_ended(&self) -> bool {
        self.ended
    }

    /// Whether the peer's receiver was dropped, or we have aborted.
    #[inline]
    pub fn peer_gone(&self) -> bool {
        self.peer_gone
    }

    /// Whether both directions are over and everything was said, so the link can go.
    #[inline]
    pub fn is_finished(&self) -> bool {
        // A peer whose receiver is gone needs no end mark.
        let sending_over = (self.end_acked || self.peer_gone) && self.reason.is_none();
        sending_over
            && !self.is_receiving()
            && Control { ping: false, ..self.unsaid } == Control::default()
    }
}
