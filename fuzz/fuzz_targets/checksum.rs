//! Any Ethernet frame, to the check of its checksums on the raw-packet path of `udp://`.
#![no_main]

use verbstream_udp::checksum;
use verbstream_udp::frame::Frame;

fn is_right(frame: &[u8]) -> bool {
    matches!(Frame::from_ethernet(frame), Frame::Udp(packet) if checksum::is_right(frame, &packet))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Frame::Udp(packet) = Frame::from_ethernet(bytes) else { return };
    let has_checksum = bytes[packet.offset - 2..packet.offset] != [0, 0];
    if is_right(bytes) && has_checksum && !packet.payload.is_empty() {
        let mut damaged = bytes.to_vec();
        damaged[packet.offset + packet.payload.len() - 1] ^= 1;
        assert!(!is_right(&damaged));
    }
});
