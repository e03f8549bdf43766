//! The writers' view of a feed.

use std::any::Any;
use std::sync::Arc;

use verbstream_pages::Memory;
use verbstream_proto::SLOT_PAYLOAD;
use verbstream_ring::Context;

use super::feed::Feed;
use super::sequencer::Sequencer;
use crate::bulk::{Carrier, LoanStatuses, Outgoing, Paging, Terms};
use crate::send::{FlushTicket, Geometry, Outbox, SharedDoorbell, Wire};
use crate::{Config, Error, Lag, Peers, Result, SendQueue};

/// 128 KiB, unless the window is smaller. A record stays in its context only while the log is full.
const CONTEXT_BLOCKS: usize = 2048;

struct FeedWire {
    /// Unless there was no memory for one, and every call fails.
    feed: Option<Arc<Feed>>,
    peers: Peers,
}

struct FeedPool {
    memory: Arc<Memory>,
    loans: LoanStatuses,
}

pub(super) fn send_queue(
    config: &Config,
    outbox: Arc<Outbox>,
    feed: Option<Arc<Feed>>,
    peers: Peers,
) -> SendQueue {
    let max_message = config.max_message_size;
    let geometry = Geometry {
        headroom: 0,
        max_body: SLOT_PAYLOAD,
        max_whole: SLOT_PAYLOAD.min(max_message),
        max_message,
        immediates: false,
        is_shared: false,
        reap_mask: 0,
    };
    if let Some(Feed { layout, loans, .. }) =
        feed.as_deref().filter(|feed| !feed.layout.pool.is_empty())
    {
        let terms = Terms {
            pool_len: layout.pool.len(),
            paging: Paging::Shared,
            is_unlimited: true,
            ..Terms::default()
        };
        outbox.loans.start(
            terms,
            Arc::new(FeedPool {
                memory: layout.memory.slice(layout.pool.clone()),
                loans: loans.clone(),
            }),
        );
    }
    let bell = feed.as_ref().map_or_else(SharedDoorbell::on_heap, |feed| feed.bell.clone());
    let queue = SendQueue::new(outbox, Arc::new(FeedWire { feed, peers }), bell, geometry)
        .expect("its first context is on the heap");
    queue.finish_on_drop(!config.abort_on_drop);
    queue
}

impl Wire for FeedWire {
    fn open_context(&self, index: usize) -> Result<Arc<Context>> {
        let (context, reader) = Context::on_heap(
            self.feed.iter().fold(CONTEXT_BLOCKS, |most, feed| most.min(feed.layout.slots / 2)),
        );
        if let Some(feed) = &self.feed {
            feed.lock().sequencers.push(Sequencer::new(index, reader));
        }
        Ok(Arc::new(context))
    }

    fn wake(&self) {
        // The task times how long a subscriber keeps us waiting.
        if let Some(feed) =
            self.feed.as_ref().filter(|feed| feed.pump() && feed.config.on_lag != Lag::Wait)
        {
            feed.attention.notify_one();
        }
    }

    fn reap(&self) {
        self.wake();
    }

    fn await_credit(&self) {
        self.wake();
    }

    /// Its pieces never reach the log, and the next large message takes their block.
    fn abort_message(&self, _: usize, _: u32) {}

    fn fail(&self, _: Error, reason: Option<&str>) {
        if let Some(feed) = &self.feed {
            feed.lock().abort.get_or_insert(reason.map(str::to_owned));
            feed.attention.notify_one();
        }
        self.peers.all().iter().for_each(|(_, subscriber)| subscriber.abort(reason));
    }

    fn start_flush(&self) -> FlushTicket {
        let mut ticket = FlushTicket::default();
        if let Some(mut state) = self.feed.as_deref().map(Feed::lock) {
            ticket = state.ticket();
            if state.flushes.back().is_none_or(|last| last.0 != ticket) {
                state.flushes.push_back((ticket, None));
            }
        }
        self.wake();
        ticket
    }

    fn is_flushed(&self, ticket: &FlushTicket) -> bool {
        self.feed.iter().all(|feed| feed.lock().flushes.iter().all(|flush| flush.0 != *ticket))
    }

    fn end(&self) {
        if let Some(feed) = &self.feed {
            let _ = feed.closing.set(());
            feed.pump();
            feed.attention.notify_one();
        }
    }

    fn extension(&self) -> Option<&dyn Any> {
        Some(&self.peers)
    }

    fn doorbells(&self) -> u64 {
        self.peers.all().iter().map(|(_, subscriber)| subscriber.direction.stats().doorbells).sum()
    }
}

impl Carrier for FeedPool {
    fn open(&self) -> Result<(Arc<Memory>, LoanStatuses)> {
        Ok((self.memory.clone(), self.loans.clone()))
    }

    /// The whole pool is ours from the start.
    fn ask(&self, _: usize) {}

    fn carry(&self, loan: &mut Outgoing<'_>) -> Result<bool> {
        loan.frame.address = loan.offset as u64;
        Ok(true)
    }
}
