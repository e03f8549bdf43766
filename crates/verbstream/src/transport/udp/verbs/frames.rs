//! Decides what becomes of each frame.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::SystemTime;

use verbstream_cq::Drops;
use verbstream_udp::checksum;
use verbstream_udp::frame::Frame;

use crate::recv::Metadata;

/// The scope of a multicast group, in the low bits of its first segment, that ends at the link.
const LINK_SCOPE: u16 = 2;

#[derive(Clone, Copy)]
pub(super) struct FrameParser {
    /// The longest payload that is delivered.
    pub(super) max_len: usize,
    /// The index of the interface, which link-local addresses need and frames do not carry.
    pub(super) interface: u32,
}

impl FrameParser {
    /// Where the payload of `frame` is, and its metadata; or `None`, with the drop counted.
    #[inline]
    pub(super) fn parse(
        &self,
        frame: &[u8],
        has_good_checksums: bool,
        now: SystemTime,
        drops: &mut Drops,
    ) -> Option<(Range<usize>, Metadata)> {
        let cause = match Frame::from_ethernet(frame) {
            Frame::Udp(packet) if packet.payload.len() > self.max_len => &mut drops.too_long,
            Frame::Udp(packet) if has_good_checksums || checksum::is_right(frame, &packet) => {
                let metadata = Metadata {
                    source: Some(self.scoped(packet.source)),
                    destination: Some(self.scoped(packet.destination)),
                    timestamp: Some(now),
                    ..Metadata::default()
                };
                return Some((packet.offset..packet.offset + packet.payload.len(), metadata));
            }
            Frame::Fragment(_) => &mut drops.fragment,
            // The card took it for UDP.
            Frame::Udp(_) | Frame::Malformed { .. } | Frame::NotUdp => &mut drops.malformed,
        };
        *cause += 1;
        None
    }

    #[inline]
    fn scoped(&self, mut address: SocketAddr) -> SocketAddr {
        if let SocketAddr::V6(address) = &mut address {
            let ip = address.ip();
            let is_local_group = ip.is_multicast() && ip.segments()[0] & 0xf <= LINK_SCOPE;
            if is_local_group || ip.is_unicast_link_local() {
                address.set_scope_id(self.interface);
            }
        }
        address
    }
}
