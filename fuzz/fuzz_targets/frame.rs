//! Any bytes, as an Ethernet frame and as an IP packet.
#![no_main]

use verbstream_udp::frame::Frame;

fn check(bytes: &[u8], parse: fn(&[u8]) -> Frame<'_>) {
    let frame = parse(bytes);
    match frame {
        Frame::Udp(packet) => {
            let end = packet.offset + packet.payload.len();
            assert!(std::ptr::eq(&bytes[packet.offset..end], packet.payload));
            assert!(matches!(parse(&bytes[..end - 1]), Frame::Malformed { .. }));
        }
        Frame::Fragment(piece) => {
            assert!(piece.position + piece.data.len() <= 65_535);
            assert!(piece.position > 0 || !piece.last);
        }
        Frame::NotUdp => {}
        Frame::Malformed { .. } => return,
    }
    assert_eq!(parse(&[bytes, &[0xee; 8]].concat()), frame, "padding changed it");
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes, |bytes| Frame::from_ethernet(bytes));
    check(bytes, |bytes| Frame::from_ip(bytes));
});
