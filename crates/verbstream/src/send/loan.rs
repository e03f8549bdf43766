//! Memory for a large message, to fill in place and send without a copy.

use std::fmt;
use std::future::poll_fn;
use std::io::IoSlice;
use std::ops::{Deref, DerefMut};

use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use tokio::task::coop;
use verbstream_proto::SLOT_PAYLOAD;

use super::SendQueue;
use super::large::Progress;
use super::message::Sending;
use super::parts::{Parts, total_len};
use super::wait_list::{LargeTicket, RoomTicket};
use super::writer::Writer;
use crate::bulk::{Found, PoolRange, Want};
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
    /// Its place among the large sends, which it takes again if it is copied.
    turn: Option<u64>,
    /// It holds bytes for another peer than its pool's.
    is_foreign: bool,
}

enum Place {
    /// Empty once it is sent.
    Pool(Option<PoolRange>),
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
            Place::Pool(range) => range.as_ref().map_or(&[], |range| &range.bytes()[..self.len]),
            Place::Heap(bytes) => &bytes[..self.len],
        }
    }
}

impl DerefMut for Loan {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.place {
            Place::Pool(range) => {
                range.as_mut().map_or(&mut [], |range| &mut range.bytes_mut()[..self.len])
            }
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
        if let (Place::Pool(Some(range)), true) = (&mut self.place, self.is_foreign) {
            range.bytes_mut().fill(0);
        }
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan").field("len", &self.len).finish_non_exhaustive()
    }
}

/// What a `loan` that has to wait keeps between polls.
struct Borrowing {
    want: Want,
    room: Option<RoomTicket>,
    turn: LargeTicket,
}

impl Writer {
    /// Gives `None` once it is the caller's turn to use the heap. That is only after the earlier loans
    /// that are being copied, so the heap holds few.
    fn poll_borrow(
        &self,
        cx: &mut Context<'_>,
        Borrowing { want, room, turn }: &mut Borrowing,
    ) -> Poll<Result<Option<PoolRange>>> {
        loop {
            ready!(self.poll_turn(cx, room, turn))?;
            match self.poll_range(cx, room, want)? {
                Poll::Ready(None) if turn.yield_to_earlier() => {}
                Poll::Ready(range) => return Poll::Ready(Ok(range)),
                Poll::Pending => {
                    turn.renew(room.as_ref());
                    return Poll::Pending;
                }
            }
        }
    }
}

impl SendQueue {
    /// Memory for a message of `len` bytes, up to [`max_message_size`](Self::max_message_size), to
    /// fill in place and give to [`send_loan`](Self::send_loan). This is the zero-copy way to send.
    ///
    /// If the [pool](crate::Config::loan_pool) is full, it waits for the peer to read messages that
    /// were sent before the call. Where that would not make room, it waits for the large sends that
    /// are under way, and takes memory from the heap.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, nothing was lent.
    pub async fn loan(&self, len: usize) -> Result<Loan> {
        let writer = &self.0;
        coop::consume_budget().await;
        writer.check_size(len)?;
        let lent = |place, turn| Ok(Loan { place, len, turn, is_foreign: false });
        if len <= LONGEST_COPIED {
            writer.outbox.stopped().map_or(Ok(()), |_| Err(writer.outbox.refusal()))?;
            return lent(Place::Heap(zeros(len)?), None);
        }
        if writer.waiters.held() == 0
            && let Found::Range(range) = writer.look_for_range(&mut Want::for_loan(len))
        {
            return lent(Place::Pool(Some(range)), None);
        }
        let mut borrowing = Borrowing {
            want: Want::for_loan(len),
            room: None,
            turn: writer.waiters.join_large(None),
        };
        let place = match poll_fn(|cx| writer.poll_borrow(cx, &mut borrowing)).await? {
            None => Place::Heap(zeros(len)?),
            range => Place::Pool(range),
        };
        lent(place, Some(borrowing.turn.place()))
    }

    /// Sends `loan` as one message, which takes its place in the order here. The receiver needs no
    /// other call.
    ///
    /// A loan of up to 16 KiB, one from the heap or from another connection, and one for a peer
    /// without a pool, is copied; see [`SendStats::copied_loans`](crate::SendStats::copied_loans).
    /// One may wait a round trip, for the peer to make room for it.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, nothing of the message is delivered, and the loan is freed.
    pub fn send_loan(&self, mut loan: Loan) -> impl Future<Output = Result<()>> + Send {
        let (writer, len) = (&self.0, loan.len);
        loan.is_foreign =
            matches!(&loan.place, Place::Pool(Some(range)) if !writer.outbox.loans.has_lent(range));
        async move {
            let (mut loan, mut room) = (loan, None);
            if let (Place::Pool(slot), false) =
                (&mut loan.place, loan.is_foreign || len <= LONGEST_COPIED)
            {
                let admits =
                    || slot.as_ref().map_or(Some(false), |range| writer.outbox.loans.admits(range));
                if poll_fn(|cx| writer.poll_until(cx, &mut room, admits)).await? {
                    return poll_fn(|cx| writer.poll_carry(cx, &mut room, slot, len, false)).await;
                }
            }
            let progress = Some(Progress::with(None, loan.turn));
            Sending { writer, message: &loan, progress }.await?;
            writer.outbox.copied_loans.fetch_add(1, Relaxed);
            Ok(())
        }
    }

    /// Sends `slices` as one message, such as a header and a body, without joining them first.
    ///
    /// # Cancel safety
    ///
    /// As for [`send`](Self::send).
    pub async fn send_vectored(&self, slices: &[IoSlice<'_>]) -> Result<()> {
        let (len, mut progress) = (total_len(slices), Progress::default());
        if len == 0 {
            self.send(&[]).await
        } else if len <= self.max_reserve() {
            poll_fn(|cx| self.0.poll_write(cx, &mut progress.ticket, slices)).await.map(drop)
        } else {
            let message = Parts::new(len, slices);
            poll_fn(|cx| self.0.poll_send_large(cx, &mut progress, message)).await
        }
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
