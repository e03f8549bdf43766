//! The task of one subscriber, from its joining until it can no longer be reading the feed's memory.

use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Wake, Waker};

use tokio::net::unix::pipe;
use tokio::sync::{Notify, SetOnce};
use tokio::time::{sleep, timeout};
use verbstream_pages::Memory;
use verbstream_proto::{Ending, FeedOffer};
use verbstream_ring::Cursor;

use super::feed::{Feed, Taken, cursor_on_heap};
use super::follower::{CURSOR_LEN, Follower, words};
use super::relay::Relay;
use super::seats::Bells;
use crate::driver::SharedTask;
use crate::memory_file::sealed_file;
use crate::peers::{Membership, Peers};
use crate::recv::Replies;
use crate::send::SharedDoorbell;
use crate::{Connection, Error, ErrorKind, Lag, PeerId, Result, SendQueue, Transport};

struct Subscriber {
    seat: Taken,
    replies: Arc<Replies>,
    membership: Arc<Membership>,
    observer: Arc<Observer>,
    /// If it maps the feed: a pipe that it keeps open for as long as it reads there.
    presence: Option<pipe::Receiver>,
}

/// Hears what the program does to a subscriber, and that the subscriber has read.
struct Observer {
    feed: Weak<Feed>,
    membership: Weak<Membership>,
    cursor: Cursor,
    is_disconnected: SetOnce<()>,
    /// Wakes its relay, in whichever of these tasks is free.
    news: Notify,
    task: OnceLock<Weak<SharedTask>>,
}

impl Observer {
    fn stop(&self, feed: &Feed) {
        self.cursor.stop_at_head(&feed.layout.log);
        if self.membership.upgrade().is_some_and(|membership| membership.may_finish(false)) {
            let _ = self.is_disconnected.set(());
        }
    }
}

/// It is woken under its connection's locks.
impl Wake for Observer {
    fn wake(self: Arc<Self>) {
        let Some(feed) = self.feed.upgrade() else { return };
        // At once, so that it gets nothing that is sent after an abort.
        if self.membership.upgrade().is_some_and(|it| it.is_unwanted() && !it.may_finish(false)) {
            self.stop(&feed);
        }
        feed.attention.notify_one();
    }
}

/// Woken by the call that disconnects a subscriber, with no lock of the feed or the connection held.
struct Disconnection(Arc<Observer>);

impl Wake for Disconnection {
    fn wake(self: Arc<Self>) {
        if let Some(feed) = self.0.feed.upgrade() {
            feed.disconnect(Box::new(move |feed| self.0.stop(feed)));
        }
    }
}

pub(super) fn evict(membership: &Membership) {
    let reason = "it was a window behind the feed, and kept the publisher waiting for too long";
    let text = "a subscriber kept the publisher waiting for too long, and was evicted; have it read sooner, or change `Config::on_lag`";
    membership.evict(reason, Error::fatal(ErrorKind::TimedOut, text));
}

fn offer(feed: &Feed, sequence: u64) -> FeedOffer {
    FeedOffer {
        slots: feed.layout.slots as u32,
        may_skip: feed.config.on_lag == Lag::Skip,
        sequence,
    }
}

/// Has the peer of `tx` map the feed, if it can.
fn seat_in_place(
    feed: &Arc<Feed>,
    tx: &SendQueue,
    start: (u64, u64),
) -> Option<(Taken, Cursor, pipe::Receiver)> {
    let (file, cursor_file) = (feed.layout.file.as_ref()?, sealed_file(CURSOR_LEN).ok()?);
    let cursor =
        Cursor(words(Arc::new(Memory::shared(&cursor_file, CURSOR_LEN).ok()?), Cursor::WORDS));
    let (seat, (theirs, ours), wire) =
        (Taken::new(feed, cursor.clone(), Some(start)), pipe::pipe().ok()?, tx.wire().clone());
    let [data, credit] = wire
        .offer_feed(offer(feed, start.1), &[file.as_fd(), cursor_file.as_fd(), theirs.as_fd()])?;
    let bells = Bells { data, credit, wake: Box::new(move || wire.wake()) };
    seat.change(|seat| {
        (seat.bells, seat.flushed, seat.is_mapped) = (Some(bells), u64::MAX, true);
        // It may have gone to sleep since the offer.
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        seat.ring();
    });
    Some((seat, cursor, ours))
}

/// Starts its task on the current runtime.
pub(super) fn join(
    feed: &Arc<Feed>,
    peers: &Peers,
    Connection { tx, join_state, peer, .. }: Connection,
) {
    let bookmark = join_state
        .place
        .bookmark
        .as_ref()
        .and_then(|it| it.get()?.downcast_ref::<Option<Taken>>()?.as_ref());
    let start = bookmark
        .map_or_else(|| Taken::new(feed, cursor_on_heap(), None).start, |bookmark| bookmark.start);
    let (seat, cursor, presence) =
        match (peer.transport == Transport::Shm).then(|| seat_in_place(feed, &tx, start)).flatten()
        {
            Some((seat, cursor, presence)) => (seat, cursor, Some(presence)),
            None => {
                let cursor = cursor_on_heap();
                (Taken::new(feed, cursor.clone(), Some(start)), cursor, None)
            }
        };
    // Only the feed's own end may say that it has finished.
    tx.finish_on_drop(false);
    let (id, replies, lifecycle) =
        (PeerId::next(), Replies::new(tx), join_state.account.lifecycle.clone());
    let membership = Membership::new(peer, &replies, lifecycle.clone());
    let (is_disconnected, news, task) = Default::default();
    let observer = Arc::new(Observer {
        feed: Arc::downgrade(feed),
        membership: Arc::downgrade(&membership),
        cursor,
        is_disconnected,
        news,
        task,
    });
    lifecycle.observe(Waker::from(observer.clone()));
    membership.on_disconnect.get_or_init(|| Arc::new(Disconnection(observer.clone())).into());
    seat.change(|seat| seat.membership = Some(membership.clone()));
    peers.add(id, &membership);
    let abort = feed.lock().abort.clone();
    abort.iter().for_each(|reason| membership.abort(reason.as_deref()));
    if bookmark.is_some_and(Taken::was_evicted) {
        evict(&membership);
    }
    let subscriber = Subscriber { seat, replies, membership, observer: observer.clone(), presence };
    observer.task.get_or_init(|| SharedTask::spawn(subscriber.run(id, peers.clone())));
}

impl Subscriber {
    async fn run(self, id: PeerId, peers: Peers) {
        let (feed, tx) = (self.seat.feed.clone(), &self.replies.sender);
        let followed = tokio::select! {
            biased;
            error = tx.closed() => Err(error),
            followed = self.follow() => followed,
        };
        self.observer.cursor.stop_at_head(&feed.layout.log);
        let outcome = match followed {
            Ok(ending) => tx.end_with(ending).await,
            Err(error) => Err(error),
        };
        let has_reached_end = outcome.is_ok();
        let fault = outcome.err().filter(|error| {
            error.kind() != ErrorKind::PeerClosed && !self.membership.is_dismissed()
        });
        fault.iter().for_each(|fault| tx.abort_with(&fault.to_string()));

        let Self { seat, replies, membership, presence, .. } = self;
        membership.leave();
        peers.remove(id, membership.lifecycle.clone(), replies.eviction.get().cloned().or(fault));
        drop((replies, membership, peers));
        // One that was disconnected has yet to read what came before that.
        let is_owed = has_reached_end && !feed.ending.initialized();
        seat.change(|seat| (seat.bells, seat.membership, seat.has_left) = (None, None, !is_owed));
        let Some(presence) = presence else { return };
        let gone = || async {
            while presence.readable().await.is_ok()
                && !matches!(presence.try_read(&mut [0; 64]), Ok(0))
            {}
        };
        if is_owed {
            let _ = timeout(feed.config.close_timeout, async {
                tokio::select! { () = gone() => {}, _ = feed.ending.wait() => {} }
            })
            .await;
            seat.change(|seat| seat.has_left = true);
        }
        tokio::select! {
            () = gone() => {}
            () = feed.over.wait() => {}
        }
        seat.change(|seat| seat.is_mapped = false);
    }

    /// Waits until no more is to be added for it, and gives what its end mark is to say.
    async fn ending(&self) -> Ending {
        tokio::select! {
            biased;
            () = self.observer.is_disconnected.wait() => Ending::Finished,
            ending = self.seat.feed.ending.wait() => *ending,
        }
    }

    /// Returns once only the end mark is left to send.
    async fn follow(&self) -> Result<Ending> {
        if self.presence.is_some() {
            return Ok(self.ending().await);
        }
        let Self { seat, observer, replies, membership, .. } = self;
        let (feed, tx, [data, credit]) =
            (&seat.feed, &replies.sender, [(); 2].map(|()| SharedDoorbell::on_heap()));
        let follower = Follower::new(
            offer(feed, seat.start.1),
            feed.layout.memory.clone(),
            observer.cursor.clone(),
            credit.clone(),
        );
        let (relay, woken) = (
            Relay { follower, seat, tx, data_bell: data.clone(), news: &observer.news },
            observer.clone(),
        );
        let wake = Box::new(move || {
            woken.news.notify_one();
            // The publisher's own task may not yield for long.
            woken.task.get().and_then(Weak::upgrade).inspect(SharedTask::hurry);
        });
        seat.change(|seat| seat.bells = Some(Bells { data, wake, credit }));
        let stalled = async {
            tokio::select! { () = feed.closing.wait() => {}, _ = self.ending() => {} }
            tx.wire().expect_end();
            self.ending().await;
            observer.news.notify_one();
            let (limit, mut before) = (feed.config.close_timeout, None);
            while before.replace(membership.direction.progress()) != before {
                sleep(limit).await;
            }
            Error::timed_out(
                "the subscriber read none of the last messages",
                limit,
                "close_timeout",
            )
        };
        tokio::select! {
            biased;
            sent = relay.run(|| feed.ending.initialized() || observer.is_disconnected.initialized()) => sent?,
            error = stalled => return Err(error),
        }
        Ok(self.ending().await)
    }
}
