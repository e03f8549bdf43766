//! Room for one message, to fill in place.

use std::borrow::Cow;
use std::fmt;
use std::future::poll_fn;
use std::ops::{Deref, DerefMut};

use tokio::task::coop;
use verbstream_proto::lone_message_tag;
use verbstream_ring::{ClaimError, Part, Reservation};

use super::SendQueue;
use crate::{Error, ErrorKind, Result};

/// Tells the transport when blocks are given up. It is declared after the blocks, so that it is
/// dropped after them.
#[derive(Clone)]
struct AbandonGuard<'a> {
    queue: Cow<'a, SendQueue>,
    /// The length of the whole message.
    len: usize,
    due: bool,
}

impl AbandonGuard<'_> {
    fn headroom(&self) -> usize {
        self.queue.0.geometry.headroom
    }

    fn commit(mut self, blocks: Reservation) -> Result<()> {
        let committed = blocks.commit(self.headroom() + self.len, lone_message_tag(self.len));
        let positions = committed.map_err(|_| self.voided())?;
        let outcome = self.queue.0.committed(positions, 1, self.len);
        self.due = false;
        outcome
    }

    fn voided(&self) -> Error {
        if self.queue.0.context.is_closed() {
            return self.queue.0.outbox.refusal();
        }
        let text = "another part of this permit was dropped, so the message was not sent; commit every part";
        Error::new(ErrorKind::InvalidInput, text)
    }
}

impl Drop for AbandonGuard<'_> {
    fn drop(&mut self) {
        if self.due {
            self.queue.0.abandoned();
        }
    }
}

/// Room for one message. It derefs to the bytes, which at first hold leftovers of earlier messages
/// to the same peer. Dropping it sends nothing and stalls nothing.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> verbstream::Result<()> {
/// # let (near, far) = verbstream::Connection::pair()?;
/// # let ((_, tx), (mut rx, _)) = (near.into_split(), far.into_split());
/// let mut permit = tx.reserve(1024).await?;
/// permit[..5].copy_from_slice(b"hello");
/// permit.truncate(5);
/// permit.commit()?;
/// assert_eq!(rx.recv().await?.unwrap(), b"hello");
/// # Ok(()) }
/// ```
#[must_use = "a permit sends nothing unless it is committed"]
pub struct Permit<'a> {
    blocks: Reservation,
    guard: AbandonGuard<'a>,
}

impl<'a> Permit<'a> {
    fn new(queue: Cow<'a, SendQueue>, blocks: Reservation, len: usize) -> Self {
        Self { blocks, guard: AbandonGuard { queue, len, due: true } }
    }

    /// Shortens the message to `len` bytes, if it is longer.
    pub fn truncate(&mut self, len: usize) {
        self.guard.len = self.guard.len.min(len);
    }

    /// Sends the message.
    ///
    /// # Errors
    ///
    /// The direction was shut down or failed meanwhile, and nothing was sent.
    pub fn commit(self) -> Result<()> {
        let queue = &self.guard.queue.0;
        // Truncation gives room back, which a waiting writer may need.
        let shrunk = self.blocks.len() > queue.blocks_for(self.guard.len) * verbstream_ring::BLOCK;
        let waiting = (shrunk && queue.waiters.held() > 0).then(|| queue.waiters.clone());
        let outcome = self.guard.commit(self.blocks);
        waiting.inspect(|waiters| waiters.wake());
        outcome
    }
}

impl Permit<'static> {
    /// Divides the permit before byte `mid`, or at its end if that comes first.
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> verbstream::Result<()> {
    /// # let (near, far) = verbstream::Connection::pair()?;
    /// # let ((_, tx), (mut rx, _)) = (near.into_split(), far.into_split());
    /// let (mut head, mut body) = tx.reserve_owned(6).await?.split_at(2);
    /// let filler = std::thread::spawn(move || {
    ///     body.copy_from_slice(b"body");
    ///     body.commit()
    /// });
    /// head.copy_from_slice(b"h:");
    /// head.commit()?;
    /// assert_eq!(rx.recv().await?.unwrap(), b"h:body");
    /// # filler.join().unwrap() }
    /// ```
    pub fn split_at(self, mid: usize) -> (PermitPart, PermitPart) {
        let start = self.guard.headroom();
        PermitPart { part: self.blocks.into_part(start..start + self.guard.len), guard: self.guard }
            .split_at(mid)
    }
}

impl Deref for Permit<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.blocks[self.guard.headroom()..][..self.guard.len]
    }
}

impl DerefMut for Permit<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.blocks[self.guard.headroom()..][..self.guard.len]
    }
}

impl fmt::Debug for Permit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// Some of the bytes of a split [`Permit`], to which it derefs.
///
/// The message may leave when the last part is committed. Dropping any part voids it at once, and
/// later messages pass; its blocks are used again when every part is gone.
#[must_use = "dropping a part voids the whole message"]
pub struct PermitPart {
    part: Part,
    guard: AbandonGuard<'static>,
}

impl PermitPart {
    /// Divides the part before byte `mid`, or at its end if that comes first.
    pub fn split_at(self, mid: usize) -> (Self, Self) {
        let (front, back) = self.part.split_at(mid);
        (Self { part: front, guard: self.guard.clone() }, Self { part: back, guard: self.guard })
    }

    /// Marks the part as filled, and sends the message if it is the last.
    ///
    /// # Errors
    ///
    /// Another part was dropped already, or the direction was shut down or failed.
    pub fn commit(self) -> Result<()> {
        let Self { part, guard } = self;
        match part.finish() {
            Ok(Some(whole)) => guard.commit(whole),
            Ok(None) => Ok(()),
            Err(_) => Err(guard.voided()),
        }
    }
}

impl Deref for PermitPart {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.part
    }
}

impl DerefMut for PermitPart {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.part
    }
}

impl fmt::Debug for PermitPart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PermitPart").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl SendQueue {
    /// Waits for room for a message of `len` bytes, to fill in place.
    ///
    /// Later messages of this context wait behind the permit until it is committed or dropped.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, nothing was reserved.
    pub async fn reserve(&self, len: usize) -> Result<Permit<'_>> {
        Ok(Permit::new(Cow::Borrowed(self), self.reservation(len).await?, len))
    }

    /// Like [`reserve`](Self::reserve), but the permit can move to another task, and be split.
    pub async fn reserve_owned(&self, len: usize) -> Result<Permit<'static>> {
        Ok(Permit::new(Cow::Owned(self.clone()), self.reservation(len).await?, len))
    }

    async fn reservation(&self, len: usize) -> Result<Reservation> {
        let limit = self.max_reserve();
        if len > limit {
            coop::consume_budget().await;
        }
        if limit == self.max_message_size() {
            // Here `send` is no remedy.
            self.0.check_size(len)?;
        } else if len > limit {
            let text = format!(
                "cannot reserve {len} bytes, since `max_reserve()` is {limit}; reserve less, or use `send`"
            );
            return Err(Error::new(ErrorKind::MessageTooLarge, text));
        }
        let (blocks, mut ticket) = (self.0.blocks_for(len), None);
        let attempt = |keep| match Reservation::new(&self.0.context, blocks, keep)? {
            // It could keep a backlog waiting for ever; see `WaitList::try_seize`.
            raced if self.0.waiters.is_seized() => {
                drop(raced);
                self.0.abandoned();
                Err(ClaimError::Full)
            }
            reserved => Ok(reserved),
        };
        let reserved = poll_fn(|cx| self.0.poll_room(cx, &mut ticket, blocks, attempt)).await;
        // A reservation that lost a race with `shutdown` has left a skip record.
        reserved.inspect_err(|_| self.0.abandoned())
    }
}
