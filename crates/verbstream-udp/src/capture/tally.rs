//! Accounts for every frame that gives no packet.

use std::fmt;

/// Further protocols are counted together, so that a damaged file cannot grow the list.
const MAX_PROTOCOLS: usize = 32;

/// Frames that may have been UDP and gave no packet, by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Drops {
    /// The capture's snapshot length cut it short.
    pub truncated: u64,
    /// Its headers made no sense, or its interface has an unknown link type.
    pub malformed: u64,
    /// It was a fragment of a packet that could not be put together.
    pub fragment: u64,
    /// It is encrypted, or of an unknown protocol that may carry UDP.
    /// [`Reader::skipped`](super::Reader::skipped) names those.
    pub undecoded: u64,
}

/// What a skipped frame holds. It prints as a name, such as `TCP` or `EtherType 0x88b5`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Protocol(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Link(u16),
    Ether(u16),
    Ip(u8),
    /// It carries no UDP that is wanted.
    Named(&'static str),
    /// It may carry UDP.
    Opaque(&'static str),
}

impl Kind {
    fn named(self) -> Self {
        match self {
            Self::Ether(0x0806 | 0x8035) => Self::Named("ARP"),
            Self::Ether(0x8808) => Self::Named("Ethernet flow control"),
            Self::Ether(0x8809) => Self::Named("LACP"),
            Self::Ether(0x8863) => Self::Named("PPPoE discovery"),
            Self::Ether(0x888e) => Self::Named("EAPOL"),
            Self::Ether(0x88cc) => Self::Named("LLDP"),
            Self::Ether(0x88e5) => Self::Opaque("MACsec"),
            Self::Ether(0x88f7) => Self::Named("PTP"),
            Self::Ether(0x8915) => Self::Named("RoCE v1"),
            Self::Ether(0x9000) => Self::Named("Ethernet loopback"),
            Self::Ip(1 | 58) => Self::Named("ICMP"),
            Self::Ip(2) => Self::Named("IGMP"),
            Self::Ip(6) => Self::Named("TCP"),
            Self::Ip(50) => Self::Opaque("IPsec ESP"),
            Self::Ip(51) => Self::Opaque("IPsec AH"),
            Self::Ip(108) => Self::Opaque("IPComp"),
            Self::Ip(115) => Self::Opaque("L2TP"),
            Self::Ip(132) => Self::Named("SCTP"),
            Self::Ip(136) => Self::Opaque("UDP-Lite"),
            other => other,
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Kind::Link(number) => write!(f, "link type {number}"),
            Kind::Ether(number) => write!(f, "EtherType {number:#06x}"),
            Kind::Ip(number) => write!(f, "IP protocol {number}"),
            Kind::Named(name) | Kind::Opaque(name) => f.write_str(name),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Tally {
    /// Sorted.
    pub(super) ports: Option<Vec<u16>>,
    pub(super) drops: Drops,
    pub(super) skipped: Vec<(Protocol, u64)>,
}

impl Tally {
    /// Whether a frame to `port` is wanted; if not, it is counted. What has no known port may have
    /// been for one of ours.
    #[inline]
    pub(super) fn admits(&mut self, port: Option<u16>) -> bool {
        let filter = self.ports.as_ref().zip(port);
        let is_wanted = filter.is_none_or(|(ports, port)| ports.binary_search(&port).is_ok());
        if !is_wanted {
            self.skip(Kind::Named("UDP to other ports"));
        }
        is_wanted
    }

    pub(super) fn lose_fragments(&mut self, port: Option<u16>, pieces: u64) {
        if pieces > 0 && self.admits(port) {
            self.drops.fragment += pieces;
        }
    }

    pub(super) fn skip(&mut self, kind: Kind) {
        let kind = kind.named();
        match kind {
            Kind::Link(_) => self.drops.malformed += 1,
            Kind::Ether(_) | Kind::Opaque(_) => self.drops.undecoded += 1,
            Kind::Ip(_) | Kind::Named(_) => {}
        }
        match self.skipped.iter().position(|(known, _)| known.0 == kind) {
            Some(index) => self.skipped[index].1 += 1,
            None if self.skipped.len() < MAX_PROTOCOLS => self.skipped.push((Protocol(kind), 1)),
            None => match self.skipped.get_mut(MAX_PROTOCOLS) {
                Some((_, others)) => *others += 1,
                None => self.skipped.push((Protocol(Kind::Named("other protocols")), 1)),
            },
        }
    }
}
