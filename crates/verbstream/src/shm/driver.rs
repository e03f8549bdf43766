//! The task of one connection. The handshake starts it; it ends when both directions have, or at
//! a fault. It never touches a message.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::Interest;
use tracing::Instrument;
use verbstream_proto::{CONTROL_LEN, Violation};

use super::channel::Channel;
use super::process::PeerProcess;
use crate::fan_in::Ticket;
use crate::send::CloseDeadline;
use crate::{Error, Result};

/// Reads after which the other work gets a turn, so that a peer which never stops talking cannot
/// put off the close deadline. Otherwise reads come first, and an acknowledgement beats it.
const READS_PER_TURN: u32 = 1000;

/// Fails every waiter if the task is dropped with its runtime.
struct Driver(Arc<Channel>);

impl Drop for Driver {
    fn drop(&mut self) {
        self.0.fail(Error::runtime_gone());
    }
}

pub(super) fn spawn(
    channel: Arc<Channel>,
    peer: PeerProcess,
    close_timeout: Duration,
    ticket: Option<Ticket>,
) {
    let driver = Driver(channel);
    let task = async move {
        let _ticket = ticket;
        match drive(&driver.0, peer, close_timeout).await {
            Ok(()) => tracing::debug!("closed"),
            Err(error) => {
                tracing::warn!(%error, "failed");
                driver.0.fail(error);
            }
        }
    };
    tokio::spawn(task.in_current_span());
}

async fn drive(channel: &Channel, peer: PeerProcess, close_timeout: Duration) -> Result<()> {
    let socket = &channel.socket;
    let mut deadline = CloseDeadline::new(close_timeout);
    let (mut message, mut filled) = ([0; CONTROL_LEN], 0);
    let mut reads = 0;
    let mut lost = pin!(peer.lost(channel));
    while !channel.is_finished() {
        let read = || socket.receive(&mut message[filled..]);
        tokio::select! {
            biased;
            read = socket.async_io(Interest::READABLE, read), if reads < READS_PER_TURN => match read {
                Ok(read) if read.len == 0 => return Err(Error::peer_lost("its process closed the connection or died")),
                Ok(read) if read.truncated || !read.descriptors.0.is_empty() => {
                    return Err(Error::violation(Violation("it passed descriptors after its hello")));
                }
                Ok(read) => (filled, reads) = (filled + read.len, reads + 1),
                Err(error) => return Err(Error::peer_lost(error)),
            },
            _ = socket.async_io(Interest::WRITABLE, || channel.write_unsent()), if channel.has_unsent() => {}
            error = deadline.expired(&channel.outbox) => return Err(error),
            error = &mut lost => return Err(error),
            () = std::future::ready(()), if reads == READS_PER_TURN => reads = 0,
            // A commit tells nobody on this side, but a send in progress never waits.
            () = tokio::task::yield_now(), if channel.is_end_due() => channel.end(),
            () = channel.attention.notified(), if !channel.is_end_due() => {}
        }
        if filled == CONTROL_LEN {
            channel.receive(&message)?;
            filled = 0;
        }
    }
    Ok(())
}
