//! The task of one connection. The handshake starts it; it ends when both directions have, or at
//! a fault. It never touches a message.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::io::Interest;
use verbstream_proto::{LAST_WORD_LEN, Session};

use super::control::{ControlSocket, PartialMessage};
use super::idle::IdleTimer;
use super::process::PeerProcess;
use crate::connection::PeerPermit;
use crate::driver::{self, Driver};
use crate::send::{CloseDeadline, CloseProgress};
use crate::{Error, Result};

/// Reads after which the other work gets a turn, so that a peer which never stops talking cannot
/// put off the close deadline. Otherwise reads come first, and an acknowledgement beats it.
const READS_PER_TURN: u32 = 1000;

struct ShmDriver {
    control_socket: Arc<ControlSocket>,
    lost: Pin<Box<dyn Future<Output = Error> + Send>>,
    deadline: CloseDeadline,
    idle: IdleTimer,
    reads: u32,
    unread: PartialMessage,
    _ticket: Option<PeerPermit>,
}

pub(super) fn spawn(
    control_socket: Arc<ControlSocket>,
    peer: PeerProcess,
    idle: IdleTimer,
    close_timeout: Duration,
    ticket: Option<PeerPermit>,
) {
    let (lifecycle, watched) = (control_socket.lifecycle.clone(), control_socket.clone());
    let driver = ShmDriver {
        control_socket,
        lost: Box::pin(async move { peer.lost(&watched).await }),
        deadline: CloseDeadline::new(close_timeout),
        idle,
        reads: 0,
        unread: ([0; LAST_WORD_LEN], 0),
        _ticket: ticket,
    };
    driver::spawn(lifecycle, driver);
}

impl Driver for ShmDriver {
    async fn step(&mut self) -> Result<()> {
        let Self { control_socket, lost, deadline, idle, reads, unread, .. } = self;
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
            read = socket.async_io(Interest::READABLE, || control_socket.read(unread)), if *reads < READS_PER_TURN => {
                read.map_err(|error| Error::peer_lost(&error).caused_by(error))??;
                *reads += 1;
                control_socket.has_pages.fetch_or(std::mem::take(&mut idle.awaits_credit), Relaxed);
            }
            _ = socket.async_io(Interest::WRITABLE, || control_socket.write_unsent()), if control_socket.has_unsent() => {}
            error = deadline.expired(&control_socket.outbox, progress) => return Err(error),
            () = idle.tick(&control_socket.has_pages, &control_socket.outbox) => {}
            error = lost => return Err(error),
            () = std::future::ready(()), if *reads == READS_PER_TURN => *reads = 0,
            // A commit tells nobody on this side, but a send in progress never waits.
            () = tokio::task::yield_now(), if control_socket.is_end_due() => control_socket.end(),
        }
        Ok(())
    }

    fn stop(&mut self, outcome: &Result<()>) {
        self.control_socket.fail(outcome.clone().err().unwrap_or_else(Error::closed));
        // One message that is kept, at either end, keeps the whole file.
        self.control_socket.outbox.loans.free_pages();
    }
}
