//! When a paced sender's packets are due. It reads no clock.

use std::time::Duration;

use tokio::time::Instant;

use crate::config::UdpSettings;

/// How far behind its schedule a sender may be and still catch up. Tokio's timer wakes up to 2 ms
/// late.
const CATCH_UP: Duration = Duration::from_millis(4);
/// The clock moves in these steps, which are those of Tokio's timer. With a finer one a busy writer
/// would find a packet or two due at each look, and pay a system call for them.
const STEP: u128 = 1_000_000 * TICKS_PER_NANO;
/// Times are in these parts of a second, so that rounding loses nothing at any real rate.
const TICKS_PER_SECOND: u128 = 1_000_000_000 * TICKS_PER_NANO;
const TICKS_PER_NANO: u128 = 1_000_000;

#[derive(Clone, Copy, Debug)]
pub(super) struct SendPacer {
    start: Instant,
    per_packet: u128,
    per_byte: u128,
    /// When the next packet is due, and the time of the last look, both since `start`.
    due: u128,
    now: u128,
}

impl SendPacer {
    /// A pacer, if the settings ask for one.
    pub(super) fn new(settings: &UdpSettings, start: Instant) -> Option<Self> {
        let (packets, bytes) = (settings.packets_per_second, settings.bytes_per_second);
        let period = |rate: Option<u64>| rate.map_or(0, |rate| TICKS_PER_SECOND / u128::from(rate));
        let (per_packet, per_byte) = (period(packets), period(bytes));
        packets.or(bytes).map(|_| Self { start, per_packet, per_byte, due: 0, now: 0 })
    }

    pub(super) fn set_time(&mut self, now: Instant) {
        self.now = (now - self.start).as_nanos() * TICKS_PER_NANO / STEP * STEP;
        self.due = self.due.max(self.now.saturating_sub(CATCH_UP.as_nanos() * TICKS_PER_NANO));
    }

    /// Counts a packet of `len` bytes as sent, if one is due.
    #[inline]
    pub(super) fn admit(&mut self, len: usize) -> bool {
        let is_due = self.due <= self.now;
        if is_due {
            self.due += self.per_packet.max(self.per_byte * len as u128);
        }
        is_due
    }

    /// When the next packet is due, unless it is already.
    pub(super) fn next_due(&self) -> Option<Instant> {
        let since_start =
            || Duration::from_nanos((self.due.next_multiple_of(STEP) / TICKS_PER_NANO) as u64);
        (self.due > self.now).then(|| self.start + since_start())
    }
}
