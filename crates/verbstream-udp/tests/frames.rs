//! The frame parser, on frames that are put together here byte by byte.

use verbstream_udp::frame::Frame;

const PAYLOAD: &[u8] = b"sixteen bytes...";

fn udp() -> Vec<u8> {
    [&[0, 7, 0, 9, 0, 24, 0, 0], PAYLOAD].concat()
}

fn ipv4(protocol: u8, fragmentation: u16, options: &[u8], body: &[u8]) -> Vec<u8> {
    let header = 20 + options.len();
    let [len, flags] = [(header + body.len()) as u16, fragmentation].map(u16::to_be_bytes);
    let rest = [64, protocol, 0, 0, 10, 0, 0, 1, 10, 0, 0, 2];
    [&[0x40 | (header / 4) as u8, 0][..], &len, &[0, 5], &flags, &rest, options, body].concat()
}

fn ipv6(protocol: u8, extensions: &[u8], body: &[u8]) -> Vec<u8> {
    let len = ((extensions.len() + body.len()) as u16).to_be_bytes();
    let [from, to] = [1, 2].map(u128::to_be_bytes);
    [&[0x60, 0, 0, 0][..], &len, &[protocol, 64], &from, &to, extensions, body].concat()
}

fn ethernet(tags: &[u8], ip: &[u8]) -> Vec<u8> {
    let ether_type = if ip[0] >> 4 == 4 { [8, 0] } else { [0x86, 0xdd] };
    [&[2; 12], tags, &ether_type, ip].concat()
}

/// The same UDP packet behind each kind of IP header, and its addresses.
fn packets() -> Vec<(Vec<u8>, [&'static str; 2])> {
    let (v4, v6) = (["10.0.0.1:7", "10.0.0.2:9"], ["[::1]:7", "[::2]:9"]);
    let hop_by_hop = [43, 0, 1, 4, 0, 0, 0, 0];
    let routing = [51, 1, 0, 0, 0, 0, 0, 0, 9, 9, 9, 9, 9, 9, 9, 9];
    let authentication = [44, 1, 0, 0, 9, 9, 9, 9, 9, 9, 9, 9];
    let only_fragment = [17, 0, 0, 0, 0, 0, 0, 1];
    let extensions = [&hop_by_hop[..], &routing, &authentication, &only_fragment].concat();
    vec![
        (ipv4(17, 0x4000, &[], &udp()), v4),
        (ipv4(17, 0, &[1; 40], &udp()), v4),
        (ipv6(17, &[], &udp()), v6),
        (ipv6(0, &extensions, &udp()), v6),
    ]
}

#[test]
fn finds_the_payload_behind_tags_options_and_extensions_and_before_padding() {
    for (ip, addresses) in packets() {
        for tags in [&[][..], &[0x81, 0, 0, 5], &[0x88, 0xa8, 0, 4, 0x81, 0, 0, 5]] {
            let frame = [ethernet(tags, &ip), vec![0xee; 6]].concat();
            let Frame::Udp(packet) = Frame::from_ethernet(&frame) else { panic!("{frame:x?}") };
            assert_eq!([packet.source, packet.destination].map(|a| a.to_string()), addresses);
            assert_eq!(packet.payload, PAYLOAD);
            assert_eq!(packet.offset, frame.len() - 6 - PAYLOAD.len());
        }
        assert!(matches!(Frame::from_ip(&ip), Frame::Udp(packet) if packet.payload == PAYLOAD));
    }
}

#[test]
fn a_frame_cut_anywhere_is_malformed() {
    for (ip, _) in packets() {
        let frame = ethernet(&[0x81, 0, 0, 5], &ip);
        for len in 0..frame.len() {
            let port = (len >= frame.len() - PAYLOAD.len() - 4).then_some(9);
            assert_eq!(Frame::from_ethernet(&frame[..len]), Frame::Malformed { port }, "{len}");
        }
    }
}

#[test]
fn lengths_that_disagree_are_malformed() {
    // The version, the header's length, the IP length, and the UDP length both ways.
    for (at, value) in [(14, 0x65), (14, 0x44), (17, 19), (39, 7), (39, 25)] {
        let mut frame = [ethernet(&[], &ipv4(17, 0, &[], &udp())), vec![0; 8]].concat();
        frame[at] = value;
        assert!(matches!(Frame::from_ethernet(&frame), Frame::Malformed { .. }), "{at} {value}");
    }
    for ip in [ipv4(17, 0x2000, &[], &[0; 9]), ipv4(17, 0x1fff, &[], &[0; 8])] {
        assert_eq!(Frame::from_ip(&ip), Frame::Malformed { port: None });
    }
}

#[test]
fn a_fragment_tells_its_place() {
    for (ip, place) in [
        (ipv4(17, 0x2000, &[], PAYLOAD), (0, false)),
        (ipv4(17, 3, &[], PAYLOAD), (24, true)),
        (ipv6(44, &[17, 0, 0, 1, 0, 0, 0, 5], PAYLOAD), (0, false)),
        (ipv6(44, &[17, 0, 0, 24, 0, 0, 0, 5], PAYLOAD), (24, true)),
    ] {
        let Frame::Fragment(piece) = Frame::from_ip(&ip) else { panic!("{ip:x?}") };
        assert_eq!(((piece.position, piece.last), piece.id, piece.data), (place, 5, PAYLOAD));
    }
}

#[test]
fn other_protocols_are_not_udp_even_when_cut_or_fragmented() {
    for frame in [
        [&[2; 12][..], &[8, 6], &[0; 28]].concat(),
        ethernet(&[], &ipv4(6, 0x2000, &[], PAYLOAD)[..24]),
        ethernet(&[], &ipv6(58, &[], PAYLOAD)),
        ethernet(&[], &ipv6(44, &[6, 0, 0, 1, 0, 0, 0, 5], PAYLOAD)),
    ] {
        assert_eq!(Frame::from_ethernet(&frame), Frame::NotUdp);
    }
}
