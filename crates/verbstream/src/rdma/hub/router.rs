//! A hub's completion queue, as a source that hands every completion to its seat and yields none.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll};

use verbstream_cq::{CompletionSource, Drained, Prefetch};
use verbstream_verbs::{CompletionChannel, CompletionQueue, WorkCompletion};

use super::pool::Pool;
use crate::error::Error;
use crate::nic::Channel;
use crate::rdma::engine::POLL_LEN;
use crate::{Result, lock};

pub(super) struct Router {
    channel: Channel,
    queue: Arc<CompletionQueue>,
    pool: Weak<Mutex<Pool>>,
    polled: [WorkCompletion; POLL_LEN],
}

impl Router {
    pub(super) fn new(
        channel: CompletionChannel,
        queue: Arc<CompletionQueue>,
        pool: Weak<Mutex<Pool>>,
    ) -> Result<Self> {
        let polled = [WorkCompletion::default(); POLL_LEN];
        Ok(Self { channel: Channel::new(channel)?, queue, pool, polled })
    }
}

impl CompletionSource for Router {
    type Item = Infallible;

    fn drain(&mut self, _: &mut Prefetch<Infallible>) -> io::Result<Drained> {
        let Some(pool) = self.pool.upgrade() else { return Ok(Drained::Empty) };
        // Other seats post meanwhile, so the queue may never be empty.
        for _ in 0..(self.queue.depth() as usize).div_ceil(POLL_LEN) {
            let count = self.queue.poll(&mut self.polled).unwrap_or_else(|error| {
                lock(&pool).fail(Error::verbs(error));
                0
            });
            if count > 0 {
                let mut pool = lock(&pool);
                self.polled[..count].iter().for_each(|completion| pool.route(completion));
            }
            if count < POLL_LEN {
                return Ok(Drained::Empty);
            }
        }
        Ok(Drained::More)
    }

    fn arm(&mut self) -> io::Result<()> {
        Ok(self.queue.arm().map_err(|error| Error::verbs(error).into_fatal())?)
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.channel.poll_notified(cx).map_err(Into::into)
    }

    fn capacity(&self) -> usize {
        0
    }
}
