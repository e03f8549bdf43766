//! Which newcomers lose their places while others need them.
//!
//! Honest clients that share a processor answer one after another. To drop those that wait in that line would
//! only make them start again, so they stay for as long as the line moves and has not passed them.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use verbstream_proto::Refusal;

use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Crowd(watch::Sender<Line>);

#[derive(Clone, Copy, Default)]
struct Line {
    is_full: bool,
    served: usize,
}

impl Crowd {
    pub(super) fn join(&self, ahead: usize) -> Patience {
        Patience { line: self.0.subscribe(), turn: self.0.borrow().served + ahead }
    }

    pub(super) fn set_full(&self, is_full: bool) {
        self.0.send_if_modified(|line| std::mem::replace(&mut line.is_full, is_full) != is_full);
    }

    /// One has finished its part. Nobody waits for that, so nobody is woken.
    pub(super) fn advance(&self) {
        self.0.send_if_modified(|line| {
            line.served += 1;
            false
        });
    }
}

/// How long a newcomer may keep us waiting.
pub(crate) struct Patience {
    line: watch::Receiver<Line>,
    turn: usize,
}

impl Patience {
    /// Gives `step` until `limit`, or `when_crowded` at a time while others need its place.
    pub(crate) async fn allow<T>(
        &mut self,
        when_crowded: Duration,
        limit: Duration,
        step: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let displaced = async {
            loop {
                let before = self.line.borrow().served;
                sleep(when_crowded).await;
                let now = self.line.wait_for(|line| line.is_full).await.map(|line| line.served);
                if !now.is_ok_and(|served| before < served && served <= self.turn) {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            done = step => done,
            _ = timeout(limit, displaced) => Err(Error::refused(Refusal::Late)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::time::Instant;

    use super::*;

    /// Seconds until a silent newcomer with `ahead` before it is dropped, if one of `served` others finishes in each.
    async fn stay(ahead: usize, served: usize, is_full: bool) -> u64 {
        let (crowd, second, start) = (Crowd::default(), Duration::from_secs(1), Instant::now());
        crowd.set_full(is_full);
        let mut patience = crowd.join(ahead);
        let others = async {
            sleep(second / 2).await;
            for _ in 0..served {
                crowd.advance();
                sleep(second).await;
            }
            pending().await
        };
        tokio::select! {
            _ = patience.allow::<()>(second, 60 * second, pending()) => start.elapsed().as_secs(),
            () = others => unreachable!(),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_newcomer_stays_while_the_line_ahead_of_it_moves() {
        assert_eq!(stay(9, 0, true).await, 1, "nobody moves");
        assert_eq!(stay(9, 5, true).await, 6, "the line stops");
        assert_eq!(stay(2, 50, true).await, 3, "it is overtaken");
        assert_eq!(stay(99, 99, true).await, 60, "the limit holds");
        assert_eq!(stay(0, 0, false).await, 60, "nobody needs its place");
    }
}
