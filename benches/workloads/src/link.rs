//! What a transport provides to be measured.

use std::ops::Range;
use std::slice::ChunksExact;

use anyhow::{Result, bail};

use crate::counters::Counters;
use crate::job::Job;

/// The sending half of a link.
#[expect(async_fn_in_trait, reason = "callers name concrete types, whose futures are `Send`")]
pub trait Tx: Sized {
    /// The transport's own error, so that its future is awaited with no wrapper.
    type Error: std::error::Error + Send + Sync + 'static;

    /// Sends one message, which must leave with no further call.
    async fn send(&mut self, message: &[u8]) -> Result<(), Self::Error>;

    /// Sends several messages.
    async fn send_batch(&mut self, messages: ChunksExact<'_, u8>) -> Result<(), Self::Error> {
        for message in messages {
            self.send(message).await?;
        }
        Ok(())
    }

    /// Sends several messages that differ in length.
    async fn send_all(&mut self, messages: &[Vec<u8>]) -> Result<(), Self::Error> {
        for message in messages {
            self.send(message).await?;
        }
        Ok(())
    }

    /// Sends a message of `len` bytes that `fill` writes where it lies.
    async fn send_in_place(&mut self, _len: usize, _fill: impl FnOnce(&mut [u8])) -> Result<()> {
        bail!("this link lends no memory")
    }

    /// Has each of the job's writers send the messages with these numbers.
    async fn send_from_writers(&mut self, _: &Job, _numbers: Range<u64>) -> Result<()> {
        bail!("this link has one writer")
    }

    /// Fills in the totals that this half keeps.
    fn count(&self, _: &mut Counters) {}
}

/// The receiving half of a link.
#[expect(async_fn_in_trait, reason = "callers name concrete types, whose futures are `Send`")]
pub trait Rx {
    /// Waits for a message, and shows `read` from one to `most` of them.
    async fn receive(&mut self, most: usize, read: impl FnMut(&[u8])) -> Result<()>;

    /// Fills in the totals that this half keeps.
    fn count(&self, _: &mut Counters) {}
}
