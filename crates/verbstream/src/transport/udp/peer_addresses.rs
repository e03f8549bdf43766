//! Finds which of a host's addresses has the receiver.
//!
//! UDP has no handshake, so only an ICMP error tells of a wrong choice. On loopback it is back before
//! the write returns, and the same packet goes to the next address. From another machine it takes a
//! round trip, and what was sent meanwhile is lost.

use std::io;
use std::time::Duration;

use tokio::time::Instant;
use verbstream_udp::socket::{Losses, SendSocket, Writer};

/// Each takes a socket and 70 KiB. A name seldom has more than two.
pub(super) const MAX_ADDRESSES: usize = 8;
/// Another machine's address that has rejected nothing for so long is kept for good. A later error
/// could otherwise move the stream to an address that drops it in silence.
const TRIAL: Duration = Duration::from_secs(1);

enum Choice {
    /// The next packet goes alone, to try the current address.
    Open,
    OnTrial(Instant),
    Made,
}

pub(super) struct PeerAddresses {
    writers: Vec<Writer>,
    current: usize,
    choice: Choice,
    /// Rejected packets that went on to another address.
    resent: u64,
}

impl PeerAddresses {
    /// There is at least one socket.
    pub(super) fn new(sockets: Vec<SendSocket>, segment: bool) -> Self {
        let choice = if sockets.len() == 1 { Choice::Made } else { Choice::Open };
        let writers = sockets.into_iter().map(|socket| Writer::new(socket, segment)).collect();
        Self { writers, current: 0, choice, resent: 0 }
    }

    pub(super) fn socket(&self) -> &SendSocket {
        self.writers[self.current].socket()
    }

    pub(super) fn losses(&self) -> Losses {
        let mut sum = Losses::default();
        for each in self.writers.iter().map(Writer::losses) {
            sum.dropped += each.dropped;
            sum.rejected += each.rejected;
        }
        sum.rejected -= self.resent;
        sum
    }

    /// See [`Writer::write`].
    pub(super) fn write<'a>(
        &mut self,
        payloads: impl Iterator<Item = &'a [u8]> + Clone,
    ) -> io::Result<usize> {
        if let Choice::OnTrial(since) = self.choice {
            if self.writers[self.current].take_rejection() {
                self.try_next();
            } else if since.elapsed() > TRIAL && !self.socket().peer_addr().ip().is_loopback() {
                self.choice = Choice::Made;
            }
        }
        if !matches!(self.choice, Choice::Open) {
            return self.writers[self.current].write(payloads);
        }
        for others in (0..self.writers.len()).rev() {
            let writer = &mut self.writers[self.current];
            if writer.write(payloads.clone().take(1))? == 0 {
                return Ok(0);
            }
            if !writer.take_rejection() {
                self.choice = Choice::OnTrial(Instant::now());
                break;
            }
            self.resent += u64::from(others > 0);
            self.try_next();
        }
        Ok(1)
    }

    fn try_next(&mut self) {
        (self.current, self.choice) = ((self.current + 1) % self.writers.len(), Choice::Open);
    }
}
