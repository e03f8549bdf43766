//! Sends a feed to a subscriber that cannot map it.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::Notify;
use verbstream_proto::{Frame, Frames, LOAN_TAG, SEQUENCE_TAG};
use verbstream_ring::Entry;

use super::feed::Taken;
use super::follower::Follower;
use super::sequencer::measure;
use crate::send::SharedDoorbell;
use crate::{Error, ErrorKind, Result, SendQueue};

/// What it has claimed can no longer be skipped, so it claims little at a time.
const ENTRIES_PER_CLAIM: usize = 16;

pub(super) struct Relay<'a> {
    pub(super) follower: Follower,
    pub(super) seat: &'a Taken,
    pub(super) tx: &'a SendQueue,
    /// Armed before it waits for `news`.
    pub(super) data_bell: SharedDoorbell,
    pub(super) news: &'a Notify,
}

impl Relay<'_> {
    /// Returns once it has sent all that there was when `is_over` first said so.
    pub(super) async fn run(mut self, is_over: impl Fn() -> bool) -> Result<()> {
        let (feed, (mut flushed, mut sequence)) = (&self.seat.feed, self.seat.start);
        let (mut entries, mut flush_to) = (Vec::new(), flushed);
        self.number_from(sequence).await?;
        loop {
            let was_over = is_over();
            let overtaken =
                |_| Error::fatal(ErrorKind::TimedOut, "it kept the publisher waiting for too long");
            let mut sent_to = self.follower.reader.position();
            self.follower.reader.take(&mut entries, ENTRIES_PER_CLAIM).map_err(overtaken)?;
            for entry in &entries {
                if entry.sequence != sequence {
                    self.number_from(entry.sequence).await?;
                }
                sequence = entry.sequence + self.send(entry).await?;
                sent_to += u64::from(entry.cost);
                if self.follower.release(sent_to) {
                    feed.attention.notify_one();
                }
            }
            let position = self.follower.reader.position();
            if flush_to <= flushed {
                flush_to = feed.flush_to.load(Relaxed);
            }
            if (flushed + 1..=position).contains(&flush_to) {
                self.tx.flush().await?;
                flushed = position;
                self.seat.change(|seat| seat.flushed = position);
            } else if !self.follower.reader.has_unread() {
                if was_over {
                    return Ok(());
                }
                self.data_bell.arm();
                if !self.follower.reader.has_unread() {
                    self.news.notified().await;
                }
            }
        }
    }

    /// A peer in plain mode knows no frames.
    fn is_plain(&self) -> bool {
        self.seat.feed.config.plain.is_on
    }

    async fn number_from(&self, sequence: u64) -> Result<()> {
        if self.is_plain() {
            Ok(())
        } else {
            self.tx.send_record((SEQUENCE_TAG, &sequence.to_le_bytes()), (0, 0)).await
        }
    }

    /// Gives how many messages it had.
    async fn send(&self, entry: &Entry) -> Result<u64> {
        // SAFETY: the entry is claimed, and is released only after this call.
        let body = unsafe { self.follower.bytes_of(entry).map_err(Error::violation)?.as_ref() };
        if entry.tag == LOAN_TAG {
            return self.tx.send(body).await.map(|()| 1);
        }
        let (_, messages, bytes) = measure(entry.tag, body);
        if self.tx.takes_record(body.len()) && !self.is_plain() {
            self.tx.send_record((entry.tag, body), (messages, bytes)).await?;
        } else {
            let mut each = Vec::with_capacity(messages);
            for frame in Frames::new(entry.tag, body) {
                if let Ok(Frame::Messages { offset, len, count }) = frame {
                    each.extend((0..count).map(|index| &body[offset + index * len..][..len]));
                }
            }
            self.tx.send_batch(each).await?;
        }
        Ok(messages as u64)
    }
}
