//! The settings that concern the network and the card.

use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::net::sockopt;

use verbstream_verbs::Placement;

use super::check::check;
use crate::error::Result;

/// 15 full packets in flight. A guess, which leaves room for five connections in 8 MiB of locked memory.
pub(crate) const SEND_WINDOW: usize = 256 << 10;
/// Twice what 400 Gb/s carry in 20 µs, in each direction's sender and receiver.
const WIDE_SEND_WINDOW: usize = 2 << 20;
pub(super) const WIDE_QUEUE_DEPTH: usize = 128;
const SEND_WINDOWS: RangeInclusive<usize> = 64 << 10..=64 << 20;
const ACK_TIMEOUTS: RangeInclusive<Duration> = Duration::from_micros(8)..=Duration::from_secs(3600);
/// Seven tries, each rounded up to a power of two, must fit the link timeout with a probe's delay.
pub(super) const ACK_TIMEOUTS_PER_LINK_TIMEOUT: u32 = 24;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct NetworkSettings {
    pub(crate) traffic_class: Option<u8>,
    pub(crate) service_level: Option<u8>,
    pub(crate) ack_timeout: Option<Duration>,
    pub(super) send_window: Option<usize>,
    pub(super) is_wide: bool,
    pub(crate) placement: Placement,
}

impl NetworkSettings {
    pub(super) fn check(&self) -> Result<()> {
        check("service_level", self.service_level.unwrap_or(0), 0..=15)?;
        self.ack_timeout.map_or(Ok(()), |timeout| check("ack_timeout", timeout, ACK_TIMEOUTS))?;
        check("send_window", self.send_window.unwrap_or(SEND_WINDOW), SEND_WINDOWS)
    }

    /// The bytes of a link's send context `index`.
    pub(crate) fn context_len(&self, index: usize) -> usize {
        let default = if self.is_wide && index == 0 { WIDE_SEND_WINDOW } else { SEND_WINDOW };
        self.send_window.map_or(default, usize::next_power_of_two)
    }

    /// Gives `socket` the traffic class, if one is set. An IPv6 socket may carry IPv4 too.
    pub(crate) fn mark(&self, socket: impl AsFd, is_ipv6: bool) -> std::io::Result<()> {
        let Some(class) = self.traffic_class else { return Ok(()) };
        if is_ipv6 {
            sockopt::set_ipv6_tclass(&socket, class.into())?;
        }
        Ok(sockopt::set_ip_tos(&socket, class)?)
    }
}
