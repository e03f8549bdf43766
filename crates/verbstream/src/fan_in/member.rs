//! One peer, as the queue's source holds it.

use std::sync::Arc;
use std::task::{Context, Waker};

use verbstream_cq::{CompletionSource, Drained, Prefetch, Relay};

use crate::PeerId;
use crate::connection::JoinState;
use crate::recv::{AnySource, HeapQuota, Metadata, Peer, Run};
use crate::{Connection, Error, Result};

pub(super) struct Member {
    pub(super) id: PeerId,
    pub(super) relay: Relay<AnySource>,
    pub(super) join_state: JoinState,
    metadata: Arc<Metadata>,
    waker: Waker,
    /// It is in the round that each drain makes. Otherwise it is armed, or has stopped.
    pub(super) active: bool,
    /// Drains in a row that found nothing.
    pub(super) quiet: u32,
    /// Its runs that the queue has not given back.
    pub(super) runs_out: usize,
    /// The number of the last release that had runs of its.
    pub(super) last_release: u64,
    /// How it stopped. It leaves once its runs are back.
    pub(super) outcome: Option<Result<()>>,
    /// Its count of pieces when the receiver last left it room to send.
    had_room_at: Option<u64>,
    /// Its count of pieces at the last audit, if it had room and was holding others up.
    audited: Option<u64>,
}

impl Member {
    pub(super) fn new(id: PeerId, index: usize, connection: Connection) -> Self {
        let Connection { rx, tx, join_state, .. } = connection;
        let peer = Some(Peer { id, reply_to: tx, index });
        Self {
            id,
            relay: rx.stream.into_relay(),
            metadata: Arc::new(Metadata { peer, ..Metadata::default() }),
            waker: Waker::from(join_state.membership.clone()),
            join_state,
            active: false,
            quiet: 0,
            runs_out: 0,

            last_release: 0,
            outcome: None,
            audited: None,
            had_room_at: None,
        }
    }

    /// Moves its runs to `buffer`, marked as its own. Returns whether more may wait.
    #[inline]
    pub(super) fn drain(&mut self, buffer: &mut Prefetch<Run>, quota: &mut HeapQuota) -> bool {
        let before = buffer.iter_mut().len();
        let drained = self.relay.drain(buffer);
        let runs = buffer.iter_mut().len() - before;
        for run in buffer.iter_mut().rev().take(runs) {
            match &mut run.metadata {
                None => run.metadata = Some(self.metadata.clone()),
                Some(own) => Arc::make_mut(own).peer.clone_from(&self.metadata.peer),
            }
            quota.charge(run);
        }
        self.runs_out += runs;

        self.quiet = if runs == 0 { self.quiet.saturating_add(1) } else { 0 };
        match drained {
            Ok(Drained::Ended) => self.outcome = Some(Ok(())),
            Ok(drained) => return drained == Drained::More,
            Err(error) => {
                let unwrapped = error.downcast().map(Error::from_queue);
                self.outcome = Some(Err(unwrapped.unwrap_or_else(Error::peer_lost)));
            }
        }
        false
    }

    /// Arms it, and returns whether it then had nothing, so that its waker will report what comes.
    pub(super) fn rest(&mut self) -> bool {
        self.outcome.is_some()
            || self.relay.poll_notified(&mut Context::from_waker(&self.waker)).is_pending()
    }

    /// The receiver holds none of its window, or frees that as it fills.
    #[inline]
    pub(super) fn note_room(&mut self) {
        self.had_room_at = Some(self.join_state.membership.pieces());
    }

    /// Returns whether it has sent no piece since the last audit, with nothing to stop it.
    pub(super) fn fails_audit(&mut self, holds_others_up: bool) -> bool {
        let pieces = self.join_state.membership.pieces();
        let had_room = self.runs_out == 0 || self.had_room_at == Some(pieces);
        let now = (holds_others_up && had_room).then_some(pieces);
        std::mem::replace(&mut self.audited, now) == now && now.is_some()
    }

    pub(super) fn stop(&mut self, outcome: Result<()>) {
        self.outcome.get_or_insert(outcome);
        self.metadata.peer.iter().for_each(|peer| peer.reply_to.close());
    }
}
