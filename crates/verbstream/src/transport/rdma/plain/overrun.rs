//! Tells an orderly end from a lost message on iWARP.
//!
//! A message that finds no receive ends the connection, and the receiver sees only a disconnect. But
//! if the receive after the last message was posted before that message came, none can have been lost.

use crate::{Error, ErrorKind, Result};

/// Numbers the receives in the order of their posting, from 0.
#[derive(Default)]
pub(super) struct OverrunCheck {
    posted: u64,
    failed: u64,
    /// The latest receive that may have been posted too late.
    late: Option<u64>,
}

impl OverrunCheck {
    /// Counts a chain of receives. `had_spare` says that an earlier one was unfilled afterwards.
    pub(super) fn count_chain(&mut self, len: usize, had_spare: bool) {
        if !had_spare && self.posted > 0 {
            self.late = Some(self.posted);
        }
        self.posted += len as u64;
    }

    pub(super) fn count_failure(&mut self) {
        self.failed += 1;
    }

    /// How many messages have arrived, if `outstanding` receives have not completed.
    pub(super) fn arrivals(&self, outstanding: usize) -> u64 {
        self.posted - self.failed - outstanding as u64
    }

    /// Judges a disconnect.
    pub(super) fn verdict(&self, outstanding: usize) -> Result<()> {
        let next = self.arrivals(outstanding);
        if next < self.posted && Some(next) != self.late {
            return Ok(());
        }
        let text = "the connection ended after every receive was full, which on iWARP loses the \
                    messages that follow; raise `Config::queue_depth`, or have the peer wait for replies";
        Err(Error::fatal(ErrorKind::PeerLost, text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_end_is_clean_only_if_the_next_receive_was_posted_in_time() {
        for had_spare in [true, false] {
            let mut check = OverrunCheck::default();
            check.count_chain(4, false);
            check.count_chain(2, had_spare);
            let is_clean = (0..=6).map(|arrivals| check.verdict(6 - arrivals).is_ok());
            assert_eq!(Vec::from_iter(is_clean), [true, true, true, true, had_spare, true, false]);
        }
    }

    #[test]
    fn a_flushed_receive_is_no_message() {
        let mut check = OverrunCheck::default();
        check.count_chain(1, false);
        check.count_failure();
        assert_eq!((check.arrivals(0), check.verdict(0).is_ok()), (0, true));
    }
}
