//! A message above one record. It goes as a loan if the pool has room for it, and else in pieces.
//!
//! The large sends of one context take turns, so only one at a time waits for the pool.

use std::task::{Context, Poll, ready};

use verbstream_proto::{LOAN_FRAME_LEN, LOAN_TAG, PIECE_PREFIX, SLOT_PAYLOAD};
use verbstream_ring::ClaimError;

use super::parts::{Parts, PartsReader};
use super::pieces::Pieces;
use super::room::poll_budget;
use super::wait_list::{LargeTicket, RoomTicket, Turn};
use super::writer::Writer;
use crate::Result;
use crate::bulk::{Found, Paging, PoolRange, Want};

/// Up to this length a plain `send` is cheaper in pieces than through the pool. A guess.
const MOST_IN_PIECES: usize = 64 << 10;
/// The bytes that go to a pool at once: what Tokio's budget allows a task in one poll.
const FILL_LEN: usize = 128 * SLOT_PAYLOAD;

/// What one send keeps between polls. Dropping it cancels the send.
#[derive(Default)]
pub(super) struct Progress {
    large: Option<LargeSend>,
    /// After `large`, so that an abort mark precedes the next message.
    pub(super) ticket: Option<RoomTicket>,
    /// The place among the large sends that its message has had before.
    place: Option<u64>,
}

impl Progress {
    pub(super) fn with(ticket: Option<RoomTicket>, place: Option<u64>) -> Self {
        Self { large: None, ticket, place }
    }

    /// Gives up its large message, and keeps its ticket.
    pub(super) fn cancel(&mut self) {
        self.large = None;
    }

    /// The bytes of its large message that are no longer needed.
    pub(super) fn sent(&self) -> usize {
        match self.large.as_ref().map(|large| &large.way) {
            Some(Way::Loan { filled, .. }) => *filled,
            Some(Way::Pieces(pieces)) => pieces.sent,
            Some(Way::Undecided(_)) | None => 0,
        }
    }
}

struct LargeSend {
    way: Way,
    /// After `way`, as above. A backlog needs none, since it has the whole context.
    turn: Option<LargeTicket>,
    reader: PartsReader,
}

enum Way {
    Undecided(Want),
    Loan { range: Option<PoolRange>, filled: usize },
    Pieces(Pieces),
}

impl Writer {
    #[inline(never)]
    pub(super) fn poll_send_large(
        &self,
        cx: &mut Context<'_>,
        progress: &mut Progress,
        message: Parts<'_>,
    ) -> Poll<Result<()>> {
        if let refused @ Err(_) = self.check_size(message.len) {
            return poll_budget(cx, refused);
        }
        let Progress { large, ticket: room, place } = progress;
        let send = large.get_or_insert_with(|| {
            let way = match (MOST_IN_PIECES + 1..=self.outbox.loans.terms().pool_len)
                .contains(&message.len)
            {
                true => Way::Undecided(Want::for_send(message.len)),
                false => Way::Pieces(self.start_pieces(message.len)),
            };
            let is_backlog = room.as_ref().is_some_and(RoomTicket::is_backlogs);
            let turn = (!is_backlog).then(|| self.waiters.join_large(place.take()));
            LargeSend { way, turn, reader: PartsReader::default() }
        });
        let polled = self.poll_in_large_turn(cx, room, send, message);
        match &send.turn {
            _ if polled.is_ready() => *large = None,
            Some(turn) => _ = turn.renew(room.as_ref()),
            None => {}
        }
        polled
    }

    fn poll_in_large_turn(
        &self,
        cx: &mut Context<'_>,
        room: &mut Option<RoomTicket>,
        LargeSend { way, turn, reader }: &mut LargeSend,
        message: Parts<'_>,
    ) -> Poll<Result<()>> {
        let still_has =
            |turn: &Option<LargeTicket>| turn.as_ref().is_none_or(|turn| turn.renew(None));
        let mut has_turn = matches!(way, Way::Pieces(pieces) if pieces.sent > 0) && still_has(turn);
        loop {
            if let (false, Some(turn)) = (std::mem::replace(&mut has_turn, true), &mut *turn) {
                // If it had the turn and lost it, the next message has replaced its pieces.
                if matches!(way, Way::Pieces(pieces) if pieces.sent > 0) {
                    *way = Way::Pieces(self.start_pieces(message.len));
                }
                ready!(self.poll_turn(cx, room, turn))?;
            }
            match way {
                Way::Undecided(want) => {
                    *way = match ready!(self.poll_range(cx, room, want))? {
                        range @ Some(_) => Way::Loan { range, filled: 0 },
                        None => Way::Pieces(self.start_pieces(message.len)),
                    };
                }
                Way::Loan { range: Some(range), filled } if *filled < message.len => {
                    let run = reader.run(message, *filled);
                    *filled += ready!(self.poll_fill(
                        cx,
                        room,
                        range,
                        *filled,
                        &run[..run.len().min(FILL_LEN)]
                    ))?;
                }
                Way::Loan { range, .. } => {
                    return self.poll_carry(
                        cx,
                        room,
                        range,
                        message.len,
                        self.outbox.loans.terms().streams,
                    );
                }
                Way::Pieces(pieces) if pieces.sent == message.len => return Poll::Ready(Ok(())),
                // Each waits for room like any other record, so other writers may send in between.
                Way::Pieces(pieces) => {
                    let run = reader.run(message, pieces.sent);
                    let data = &run[..run.len().min(self.piece_len())];
                    let blocks = self.blocks_for(PIECE_PREFIX + data.len());
                    let claim = ready!(
                        self.poll_room(cx, room, blocks, |keep| self.context.claim(blocks, keep))
                    )?;
                    // After the claim, so that the first piece of any later holder comes behind it.
                    has_turn = still_has(turn);
                    if has_turn {
                        self.send_piece(claim, pieces, data)?;
                    } else {
                        drop(claim);
                        self.abandoned();
                    }
                }
            }
        }
    }

    /// Waits for `turn`, with no place in the line for `room` meanwhile.
    pub(super) fn poll_turn(
        &self,
        cx: &mut Context<'_>,
        room: &mut Option<RoomTicket>,
        turn: &mut LargeTicket,
    ) -> Poll<Result<()>> {
        match turn.poll(cx.waker()) {
            Turn::Go => Poll::Ready(Ok(())),
            Turn::Closed => poll_budget(cx, Err(self.outbox.refusal())),
            Turn::Wait => {
                *room = None;
                Poll::Pending
            }
        }
    }

    /// Runs `look` until it finds something. News of the pool wakes writers as credit does.
    pub(super) fn poll_until<T>(
        &self,
        cx: &mut Context<'_>,
        room: &mut Option<RoomTicket>,
        mut look: impl FnMut() -> Option<T>,
    ) -> Poll<Result<T>> {
        self.poll_room(cx, room, 1, |_| match self.context.is_closed() {
            true => Err(ClaimError::Closed),
            false => look().ok_or(ClaimError::Full),
        })
    }

    /// Waits for some of the pool. Gives `None` if no wait would make room.
    pub(super) fn poll_range(
        &self,
        cx: &mut Context<'_>,
        room: &mut Option<RoomTicket>,
        want: &mut Want,
    ) -> Poll<Result<Option<PoolRange>>> {
        self.poll_until(cx, room, || match self.look_for_range(want) {
            Found::Range(range) => Some(Some(range)),
            Found::Never => Some(None),
            Found::Later => None,
        })
    }

    pub(super) fn look_for_range(&self, want: &mut Want) -> Found {
        let loans = &self.outbox.loans;
        if loans.start_opening() {
            let outbox = self.outbox.clone();
            let open = move || {
                outbox.loans.open();
                outbox.wake_writers();
            };
            if loans.terms().paging == Paging::Locked {
                drop(self.runtime.spawn_blocking(open))
            } else {
                open()
            }
        }
        self.outbox.account.lifecycle.note_use();
        loans.take(want)
    }

    /// Sends the start of `bytes` on their way to byte `at` of `range`, and says how many went.
    fn poll_fill(
        &self,
        cx: &mut Context<'_>,
        room: &mut Option<RoomTicket>,
        range: &mut PoolRange,
        at: usize,
        bytes: &[u8],
    ) -> Poll<Result<usize>> {
        let loans = &self.outbox.loans;
        let len = if loans.terms().streams {
            let stream = || Some(loans.stream(range, at, bytes)).filter(|it| !matches!(it, Ok(0)));
            ready!(self.poll_until(cx, room, stream))?
                .map_err(|error| self.outbox.refusal_or(error))?
        } else {
            ready!(poll_budget(cx, ()));
            self.copy(&mut range.bytes_mut()[at..], bytes);
            bytes.len()
        };
        // Tokio's budget is spent on the rest too, but the record that follows must find some left.
        (4..len / SLOT_PAYLOAD).for_each(|_| _ = poll_budget(cx, ()));
        Poll::Ready(Ok(len))
    }

    /// Names the first `len` bytes of `range` in a record, and so leaves them to the peer.
    pub(super) fn poll_carry(
        &self,
        cx: &mut Context<'_>,
        room: &mut Option<RoomTicket>,
        range: &mut Option<PoolRange>,
        len: usize,
        is_streamed: bool,
    ) -> Poll<Result<()>> {
        let (blocks, headroom, loans) =
            (self.blocks_for(LOAN_FRAME_LEN), self.geometry.headroom, &self.outbox.loans);
        loop {
            let attempt = |keep| {
                if loans.is_crowded() {
                    Err(ClaimError::Full)
                } else {
                    self.context.claim(blocks, keep)
                }
            };
            let mut claim = ready!(self.poll_room(cx, room, blocks, attempt))?;
            let carried = loans.carry(range, len, is_streamed);
            if let Ok(Some(frame)) = carried {
                claim.bytes()[headroom..][..LOAN_FRAME_LEN].copy_from_slice(&frame.encode());
                self.outbox.account.lifecycle.note_use();
                return Poll::Ready(self.committed(
                    claim.commit(headroom + LOAN_FRAME_LEN, LOAN_TAG),
                    1,
                    len,
                ));
            }
            drop(claim);
            self.abandoned();
            carried.map_err(|error| self.outbox.refusal_or(error))?;
        }
    }
}
