//! The task of one connection. The handshake starts it; it ends when both directions have, or at
//! a fault. It never touches a message.
#![allow(unsafe_code)]

use std::pin::Pin;
use std::sync::Arc;

use std::task::Poll;

use tokio::io::Interest;
use verbstream_proto::Session;
use verbstream_ring::Context;

use super::control::ControlSocket;
use super::process::PeerProcess;
use super::segment::Segment;
use crate::Config;
use crate::connection::PeerPermit;
use crate::driver::{self, Activity, Driver, IdleClock, PeerClock, Use};
use crate::send::{CloseDeadline, CloseProgress};
use crate::{Error, Result};

/// Reads after which the other work gets a turn, so that a peer which never stops talking cannot
/// put off the close deadline. Otherwise reads come first, and an acknowledgement beats it.
const READS_PER_TURN: u32 = 1000;
/// Fewer unread blocks than this are not worth another trim.
const UNREAD_BLOCKS: usize = 128;

struct ShmDriver {
    control_socket: Arc<ControlSocket>,
    lost: Pin<Box<dyn Future<Output = Error> + Send>>,
    deadline: CloseDeadline,
    peer_clock: PeerClock,
    /// What the peer receives through.
    outbound: Arc<Segment>,
    idle: IdleClock,
    sending: Activity,
    /// The last trim left pages that were unread, so credit calls for another.
    awaits_credit: bool,
    reads: u32,

    _ticket: Option<PeerPermit>,
}

pub(super) fn spawn(
    control_socket: Arc<ControlSocket>,
    peer: PeerProcess,
    outbound: Arc<Segment>,
    config: &Config,
    ticket: Option<PeerPermit>,
) {
    let (lifecycle, watched) = (control_socket.lifecycle.clone(), control_socket.clone());
    let driver = ShmDriver {
        control_socket,
        lost: Box::pin(async move { peer.lost(&watched).await }),
        deadline: CloseDeadline::new(config.close_timeout),
        peer_clock: PeerClock::new(config.port.peer_timeout),
        outbound,
        idle: IdleClock::default(),
        sending: Activity::default(),
        awaits_credit: false,
        reads: 0,

        _ticket: ticket,
    };
    driver::spawn(lifecycle, driver);
}

impl ShmDriver {
    /// Only the sender may free a ring's pages: a receiver would race with commits, and zero messages.
    fn trim_if_idle(&mut self) {
        let ControlSocket { outbox, lifecycle, .. } = &*self.control_socket;
        self.outbound.credit_bell().arm();
        let sending =
            self.sending.judge(outbox.released() + outbox.rings().map(Context::tail).sum::<u64>());
        if sending == Use::Stopped {
            outbox.free_pages();
        }
        if outbox.loans.trim() || sending == Use::Busy {
            lifecycle.note_use();
        }
        self.awaits_credit = outbox.rings().any(|ring| ring.in_use() >= UNREAD_BLOCKS)
            || outbox.loans.has_loans_out();
    }
}

/// Lets the tasks that are ready run first. Unlike `yield_now`, it makes no system call.
async fn step_aside() {
    let mut has_waited = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

impl Driver for ShmDriver {
    async fn step(&mut self) -> Result<()> {
        let Self { control_socket, lost, deadline, peer_clock, idle, reads, .. } = self;
        if control_socket.is_finished() {
            return control_socket.lifecycle.finish(Ok(())).clone();
        }
        let socket = &control_socket.socket;
        let progress = || CloseProgress {
            awaits_peer: control_socket.session(Session::awaits_peer_end),
            moved: 0,
        };
        tokio::select! {
            biased;
            ready = socket.readable(), if *reads < READS_PER_TURN => {
                ready.map_err(|_| Error::runtime_gone())?;
                // A fan-in queue looks for sleeping peers by their sockets, where this one is about not to show.
                control_socket.wake_receiver_if_rung();
                step_aside().await;
                control_socket.read()?;
                *reads += 1;
                if std::mem::take(&mut self.awaits_credit) {
                    control_socket.lifecycle.note_use();
                }
            }
            _ = socket.async_io(Interest::WRITABLE, || control_socket.write_unsent()), if control_socket.has_unsent() => tokio::task::yield_now().await,
            error = deadline.expired(&control_socket.outbox, progress) => return Err(error),
            () = idle.tick(&control_socket.lifecycle.is_in_use) => self.trim_if_idle(),
            error = lost => return Err(error),
            due = peer_clock.ping_due(|| control_socket.session(Session::heard)) => due.map(|()| control_socket.say(Session::ping))?,
            () = std::future::ready(()), if *reads == READS_PER_TURN => *reads = 0,
            // A commit tells nobody on this side, but a send in progress never waits.
            () = tokio::task::yield_now(), if control_socket.is_end_due() => control_socket.end(),
        }
        Ok(())
    }

    fn stop(&mut self, outcome: &Result<()>) {
        self.control_socket.fail(outcome.clone().err().unwrap_or_else(Error::closed));
        // A message that is kept may hold a sender, which would keep the peer's whole file.
        if self.control_socket.outbox.rings().all(Context::is_abandoned) {
            // SAFETY: as was just checked.
            unsafe { self.outbound.detach() };
        }
    }

    async fn linger(&mut self) {
        let control_socket = &self.control_socket;
        if control_socket.owes_reason() {
            let written = control_socket
                .socket
                .async_io(Interest::WRITABLE, || control_socket.write_unsent());
            let _ = tokio::time::timeout(driver::LAST_WORD_LIMIT, written).await;
        }
    }
}

impl Drop for ShmDriver {
    fn drop(&mut self) {
        self.control_socket.hang_up();
    }
}
