//! Claim, fill, commit: the `poll_` functions that send one message.

use std::io::IoSlice;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use verbstream_proto::{PIECE_PREFIX, Piece, copy_message, lone_message_tag, write_piece};
use verbstream_ring::Claim;

use super::Geometry;
use super::large::Progress;
use super::parts::Parts;
use super::room::poll_budget;
use super::wait_list::RoomTicket;
use super::writer::Writer;
use crate::{Result, TrySendError};

/// The future of `send`. Written by hand so that its usual case is inlined into the caller.
pub(super) struct Sending<'a, 'm> {
    pub(super) writer: &'a Writer,
    pub(super) message: &'m [u8],
    pub(super) progress: Option<Progress>,
}

impl Future for Sending<'_, '_> {
    type Output = Result<()>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { writer, message, progress } = self.get_mut();
        writer.poll_send(cx, progress, message)
    }
}

impl Writer {
    /// The usual case of a small message: nobody waits, there is room, and no budget is due.
    #[inline(always)]
    pub(super) fn send_quickly(&self, message: &[u8]) -> Option<Result<()>> {
        if message.len() > self.geometry.max_whole || self.waiters.held() > 0 {
            return None;
        }
        let (headroom, len) = (self.geometry.headroom, message.len());
        let positions = self.context.write_quickly(
            headroom + len,
            lone_message_tag(len),
            #[inline(always)]
            |record| copy_message(&mut record[headroom..], message),
        )?;
        Some(self.committed(positions, 1, len))
    }

    #[inline(always)]
    pub(super) fn poll_send(
        &self,
        cx: &mut Context<'_>,
        progress: &mut Option<Progress>,
        message: &[u8],
    ) -> Poll<Result<()>> {
        if progress.is_none()
            && let Some(sent) = self.send_quickly(message)
        {
            return Poll::Ready(sent);
        }
        self.poll_send_slowly(cx, progress.get_or_insert_default(), message)
    }

    #[inline]
    fn claim_quickly(&self, ticket: &Option<RoomTicket>, blocks: usize) -> Option<Claim<'_>> {
        let is_first = ticket.is_none() && self.waiters.held() == 0;
        is_first.then(|| self.context.claim_quickly(blocks))?
    }

    fn poll_send_slowly(
        &self,
        cx: &mut Context<'_>,
        progress: &mut Progress,
        message: &[u8],
    ) -> Poll<Result<()>> {
        if message.len() > self.geometry.max_whole {
            return self.poll_send_large(
                cx,
                progress,
                Parts::new(message.len(), &[IoSlice::new(message)]),
            );
        }
        let blocks = self.blocks_for(message.len());
        if let Some(claim) = self.claim_quickly(&progress.ticket, blocks) {
            return Poll::Ready(self.send_whole(claim, message));
        }
        let claim = ready!(self.poll_room(cx, &mut progress.ticket, blocks, |keep| {
            self.context.claim(blocks, keep)
        }))?;
        Poll::Ready(self.send_whole(claim, message))
    }

    /// `message` fits one record.
    #[inline]
    pub(super) fn try_send_whole(&self, message: &[u8]) -> Result<(), TrySendError> {
        if let Some(sent) = self.send_quickly(message) {
            return Ok(sent?);
        }
        let blocks = self.blocks_for(message.len());
        let claim = self.try_room(|keep| self.context.claim(blocks, keep))?;
        Ok(self.send_whole(claim, message)?)
    }

    pub(super) fn poll_send_immediate(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Option<RoomTicket>,
        message: &[u8],
        immediate: u32,
    ) -> Poll<Result<()>> {
        let (blocks, headroom) =
            (self.blocks_for(PIECE_PREFIX + message.len()), self.geometry.headroom);
        let mut claim =
            ready!(self.poll_room(cx, ticket, blocks, |keep| self.context.claim(blocks, keep)))?;
        let piece = Piece { first: true, id: immediate, total: message.len() };
        let (len, tag) = write_piece(&mut claim.bytes()[headroom..], piece, message);
        Poll::Ready(self.committed(claim.commit(headroom + len, tag), 1, message.len()))
    }

    /// Sends a record that is packed already, with so many messages and bytes of payload.
    pub(super) fn poll_send_record(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Option<RoomTicket>,
        (tag, body): (u64, &[u8]),
        (messages, bytes): (usize, usize),
    ) -> Poll<Result<()>> {
        let (blocks, headroom) = (self.blocks_for(body.len()), self.geometry.headroom);
        let mut claim = match self.claim_quickly(ticket, blocks) {
            Some(claim) => claim,
            None => {
                ready!(self.poll_room(cx, ticket, blocks, |keep| self.context.claim(blocks, keep)))?
            }
        };
        claim.bytes()[headroom..][..body.len()].copy_from_slice(body);
        Poll::Ready(self.committed(claim.commit(headroom + body.len(), tag), messages, bytes))
    }

    /// Sends as much of `slices` as one record holds, as one message. Sends nothing for no bytes.
    pub(super) fn poll_write(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Option<RoomTicket>,
        slices: &[IoSlice<'_>],
    ) -> Poll<Result<usize>> {
        let Geometry { headroom, max_whole, .. } = self.geometry;
        let len = slices.iter().fold(0, |len, slice| max_whole.min(len + slice.len()));
        if len == 0 {
            return poll_budget(cx, Ok(0));
        }
        let blocks = self.blocks_for(len);
        let mut claim = match self.claim_quickly(ticket, blocks) {
            Some(claim) => claim,
            None => {
                ready!(self.poll_room(cx, ticket, blocks, |keep| self.context.claim(blocks, keep)))?
            }
        };
        let mut room = &mut claim.bytes()[headroom..headroom + len];
        for slice in slices {
            let (filled, rest) = room.split_at_mut(slice.len().min(room.len()));
            self.copy(filled, &slice[..filled.len()]);
            room = rest;
        }
        Poll::Ready(
            self.committed(claim.commit(headroom + len, lone_message_tag(len)), 1, len)
                .map(|()| len),
        )
    }

    /// `claim` has just the blocks that `message` needs.
    #[inline(always)]
    fn send_whole(&self, mut claim: Claim<'_>, message: &[u8]) -> Result<()> {
        let end = self.geometry.headroom + message.len();
        self.copy(&mut claim.bytes()[self.geometry.headroom..end], message);
        self.committed(claim.commit_all(lone_message_tag(message.len())), 1, message.len())
    }
}
