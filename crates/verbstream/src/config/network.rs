//! The settings that concern the network and the card.

use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::net::sockopt;
use verbstream_proto::{MAX_CONTEXTS, MAX_SEND_MEMORY};
use verbstream_verbs::Placement;

use super::check::check;
use super::settings::Config;
use crate::error::Result;

/// 15 full packets in flight. A guess, which leaves room for five connections in 8 MiB of locked memory.
pub(crate) const SEND_WINDOW: usize = MAX_SEND_MEMORY / MAX_CONTEXTS;
/// Twice what 400 Gb/s carry in 20 µs, in each direction's sender and receiver.
const WIDE_SEND_WINDOW: usize = 2 << 20;
const WIDE_QUEUE_DEPTH: usize = 128;
const SEND_WINDOWS: RangeInclusive<usize> = 64 << 10..=64 << 20;
const ACK_TIMEOUTS: RangeInclusive<Duration> = Duration::from_micros(8)..=Duration::from_secs(3600);
/// Seven tries, each rounded up to a power of two, must fit the link timeout with a probe's delay.
const ACK_TIMEOUTS_PER_LINK_TIMEOUT: u32 = 24;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct NetworkSettings {
    pub(crate) traffic_class: Option<u8>,
    pub(crate) service_level: Option<u8>,
    ack_timeout: Option<Duration>,
    send_window: Option<usize>,
    is_wide: bool,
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

/// The settings of the network and the card.
impl Config {
    /// The IP traffic class byte (DSCP times 4) of `rdma://`, `rdma-ud://`, `tcp://` and `udp://`, by
    /// which switches tell lossless traffic. By default it is the host's.
    ///
    /// On RoCE, the end that connects decides for both directions. On InfiniBand it is the QoS class,
    /// from which the subnet manager picks the service level.
    pub fn traffic_class(mut self, class: u8) -> Self {
        self.network.traffic_class = Some(class);
        self
    }

    /// The InfiniBand service level, from 0 to 15, in place of the subnet manager's choice. The end
    /// that connects decides for both directions. iWARP has none.
    pub fn service_level(mut self, level: u8) -> Self {
        self.network.service_level = Some(level);
        self
    }

    /// How long a RoCE or InfiniBand packet may go unacknowledged before it is sent again: from 8 µs
    /// to an hour, rounded up to 4.096 µs times a power of two. By default it is a 24th of
    /// [`link_timeout`](Self::link_timeout), which gives 537 ms.
    ///
    /// On a lossy network, a shorter one shortens the stall after a burst's last packet is lost. But
    /// seven timeouts in a row end the connection.
    pub fn ack_timeout(mut self, timeout: Duration) -> Self {
        self.network.ack_timeout = Some(timeout);
        self
    }

    /// The bytes that each send context of an `rdma://` or `tcp://` connection can have in flight:
    /// from 64 KiB to 64 MiB, rounded up to a power of two. Over verbs they are locked memory. The
    /// peer's [`queue_depth`](Self::queue_depth) must cover them too. Plain mode and the replies of a
    /// fan-in queue over verbs have sizes of their own.
    ///
    /// The default is 256 KiB. Where locked memory is unlimited and `queue_depth` is not set, an
    /// `rdma://` connection takes 2 MiB for its first context, and 128 slots.
    pub fn send_window(mut self, bytes: usize) -> Self {
        self.network.send_window = Some(bytes);
        self
    }

    /// Lets a card write the bytes of a message in any order (PCIe relaxed ordering), which raises
    /// the bandwidth on some hosts. Messages stay whole and in order. It is off by default, since it
    /// needs rdma-core 28.
    pub fn relaxed_ordering(mut self, is_relaxed: bool) -> Self {
        self.network.placement.relaxed_ordering = is_relaxed;
        self
    }

    /// Asks for transparent huge pages for registered buffers of 2 MiB or more, which spares the card
    /// address translations. Off by default.
    pub fn huge_pages(mut self, is_huge: bool) -> Self {
        self.network.placement.huge_pages = is_huge;
        self
    }

    pub(crate) fn device_ack_timeout(&self) -> Duration {
        self.network.ack_timeout.unwrap_or(self.link_timeout / ACK_TIMEOUTS_PER_LINK_TIMEOUT)
    }

    /// These settings with the defaults for a fast card, unless the user has chosen the depth.
    pub(crate) fn widened(mut self) -> Self {
        if self.datagram_slots.is_none() {
            (self.queue_depth, self.network.is_wide) = (WIDE_QUEUE_DEPTH, true);
        }
        self
    }
}
