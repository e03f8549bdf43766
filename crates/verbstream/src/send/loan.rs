//! Memory for a large message, to fill in place and send without a copy.

use std::fmt;
use std::future::poll_fn;
use std::io::IoSlice;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::task::coop;
use verbstream_proto::SLOT_PAYLOAD;

use super::SendQueue;
use super::loan_pool::PoolRange;
use crate::{Error, Result};

/// A message of up to one slot costs less to copy than to lend.
const LONGEST_COPIED: usize = SLOT_PAYLOAD;

/// Memory for one message, from [`SendQueue::loan`]. It derefs to the bytes, which at first hold
/// leftovers of earlier messages to the same peer.
///
/// Unlike a [`Permit`](crate::Permit), it holds up no other message, however long it is kept.
/// Dropping it returns it to its pool.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> verbstream::Result<()> {
/// # let (near, far) = verbstream::Connection::pair()?;
/// # let ((_, tx), (mut rx, _)) = (near.into_split(), far.into_split());
/// let mut frame = tx.loan(4 << 20).await?;
/// frame.fill(7);
/// tx.send_loan(frame).await?;
/// assert_eq!(rx.recv().await?.unwrap().len(), 4 << 20);
/// # Ok(()) }
/// ```
#[must_use = "a loan sends nothing unless it is given to `send_loan`"]
pub struct Loan {
    place: Place,
    len: usize,
    /// It holds bytes for another peer than its pool's.
    is_foreign: bool,
}

enum Place {
    Pool(PoolRange),
    Heap(Vec<u8>),
}

impl Loan {
    /// Shortens the message to `len` bytes, if it is longer.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

impl Deref for Loan {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.place {
            Place::Pool(range) => &range.bytes()[..self.len],
            Place::Heap(bytes) => &bytes[..self.len],
        }
    }
}

impl DerefMut for Loan {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.place {
            Place::Pool(range) => &mut range.bytes_mut()[..self.len],
            Place::Heap(bytes) => &mut bytes[..self.len],
        }
    }
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Loan {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let (Place::Pool(range), true) = (&mut self.place, self.is_foreign) {
            range.bytes_mut().fill(0);
        }
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan").field("len", &self.len).finish_non_exhaustive()
    }
}

impl SendQueue {
    /// Memory for a message of `len` bytes, up to [`max_message_size`](Self::max_message_size), to
    /// fill in place and give to [`send_loan`](Self::send_loan). This is the zero-copy way to send.
    ///
    /// If the [pool](crate::Config::loan_pool) is full, it waits for the peer to read messages that
    /// were sent before the call. Where that would not make room, it takes memory from the heap.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, nothing was lent.
    pub async fn loan(&self, len: usize) -> Result<Loan> {
        self.borrow(len, false).await
    }

    async fn borrow(&self, len: usize, is_paced: bool) -> Result<Loan> {
        coop::consume_budget().await;
        self.0.check_size(len)?;
        let (mut wait, mut range) = (None, None);
        if len > LONGEST_COPIED {
            range = poll_fn(|cx| self.0.poll_range(cx, &mut wait, len, is_paced)).await?;
        }
        let place = match range {
            Some(range) => Place::Pool(range),
            None => Place::Heap(self.check(len).and_then(|()| zeros(len))?),
        };
        Ok(Loan { place, len, is_foreign: false })
    }

    /// Sends `loan` as one message, which takes its place in the order here. The receiver needs no
    /// other call.
    ///
    /// A loan of up to 16 KiB, one from the heap or from another connection, and one for a peer
    /// without a pool, is copied; see [`SendStats::copied_loans`](crate::SendStats::copied_loans).
    /// Over `rdma://` the first waits until the peer has registered its pool, or refused to.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, nothing of the message is delivered, and the loan is freed.
    pub fn send_loan(&self, mut loan: Loan) -> impl Future<Output = Result<()>> + Send {
        let (writer, len) = (&self.0, loan.len);
        let pool = &writer.outbox.loans;
        loan.is_foreign =
            matches!(&loan.place, Place::Pool(range) if !Arc::ptr_eq(&range.pool, pool));
        async move {
            let mut loan = loan;
            let is_ours = matches!(loan.place, Place::Pool(_)) && !loan.is_foreign;
            let goes_in_place = is_ours && len > LONGEST_COPIED && writer.lends_in_place().await?;
            match &mut loan.place {
                Place::Pool(range) if goes_in_place => {
                    let (mut room, mut wait) = (None, None);
                    poll_fn(|cx| {
                        writer.poll_send_range(cx, (&mut room, &mut wait), range, (len, None))
                    })
                    .await
                }
                _ => {
                    self.send(&loan).await?;
                    writer.outbox.copied_loans.fetch_add(1, Relaxed);
                    Ok(())
                }
            }
        }
    }

    /// Sends `slices` as one message, such as a header and a body, without joining them first.
    ///
    /// # Cancel safety
    ///
    /// As for [`send`](Self::send).
    pub async fn send_vectored(&self, slices: &[IoSlice<'_>]) -> Result<()> {
        let len = slices.iter().fold(0, |len, slice| slice.len().saturating_add(len));
        if len == 0 {
            return self.send(&[]).await;
        }
        if len <= self.max_reserve() {
            let mut room = None;
            return poll_fn(|cx| self.0.poll_write(cx, &mut room, slices)).await.map(drop);
        }
        let mut loan = self.borrow(len, self.0.suits_pool(len)).await?;
        let mut filled = 0;
        for part in slices.iter().flat_map(|slice| slice.chunks(4 * SLOT_PAYLOAD)) {
            self.0.copy(&mut loan[filled..], part);
            filled += part.len();
            coop::consume_budget().await;
        }
        self.send_loan(loan).await
    }
}

fn zeros(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes
        .try_reserve_exact(len)
        .map_err(|_| Error::io("cannot make a loan", rustix::io::Errno::NOMEM))?;
    bytes.resize(len, 0);
    Ok(bytes)
}
