//! Link headers, labels and tunnels, and the names of what is skipped.

use verbstream_udp::capture::Reader;

use crate::support::{RAW, drain, ip, pcap, piece4, read, udp};

fn ethernet(ether_type: u16, parts: &[&[u8]]) -> Vec<u8> {
    [&[2; 12][..], &ether_type.to_be_bytes(), &parts.concat()].concat()
}

fn with_protocol(protocol: u8, mut packet: Vec<u8>) -> Vec<u8> {
    packet[9] = protocol;
    packet
}

fn in_ip(protocol: u8, parts: &[&[u8]]) -> Vec<u8> {
    with_protocol(protocol, piece4(0, 0, true, &parts.concat()))
}

/// Link types, each with a frame that holds `ip`.
fn wrapped(ip: &[u8]) -> Vec<(u16, Vec<u8>)> {
    let frame = &ethernet(0x800, &[ip])[..];
    let (label, last_label) = (&[0, 1, 0, 64][..], &[0, 2, 1, 64][..]);
    let payload_len = 4 + ip.len() as u8;
    vec![
        (1, ethernet(0x8847, &[label, last_label, ip])),
        (1, ethernet(0x8847, &[last_label, &[0; 4], frame])),
        (1, ethernet(0x8100, &[&[0, 7, 0x88, 0x64, 0x11, 0, 0, 1, 0, 0, 0, 0x21], ip])),
        (1, ethernet(60, &[&[0xaa, 0xaa, 3, 0, 0, 0, 8, 0], ip])),
        (1, ethernet(0x88e7, &[&[0; 4], frame])),
        (RAW, in_ip(4, &[&in_ip(4, &[ip])])),
        (RAW, in_ip(47, &[&[0, 0, 8, 0], ip])),
        (RAW, in_ip(47, &[&[0xb0, 0, 0x65, 0x58], &[1; 12], frame])),
        (RAW, in_ip(47, &[&[0x30, 0x81, 0x88, 0x0b], &[1; 12], &[0x21], ip])),
        (RAW, in_ip(47, &[&[0, 0, 0x88, 0xbe], frame])),
        (RAW, in_ip(47, &[&[0x10, 0, 0x88, 0xbe], &[0; 12], frame])),
        (RAW, in_ip(47, &[&[0x10, 0, 0x22, 0xeb], &[0; 15], &[1], &[0; 8], frame])),
        (RAW, in_ip(51, &[&[4, 1], &[0; 10], ip])),
        (9, [&[0xff, 3, 0, 0x21], ip].concat()),
        (50, [&[0x0f, 0, 8, 0], ip].concat()),
        (104, [&[0x0f, 0, 8, 0], ip].concat()),
        (192, [&[0, 0, 8, 0, 1, 0, 0, 0], frame].concat()),
        (239, [&[2, 0, 0, 0, 5, 0, 10, 0, 0, 0, 0, 0, payload_len, 0, 9, 0], ip].concat()),
        (239, [&[2, 0, 0, 0, 0, 5, 0, 10, 0, 0, 0, 0, 0, payload_len, 0, 9], ip].concat()),
        (242, [&[0; 40][..], &[8, 0, 0, 0], ip].concat()),
        (258, [&[108, 0, 0, 0, 1, 0, 0, 0, 1][..], &[0; 99], frame].concat()),
    ]
}

#[test]
fn every_wrapping_gives_its_packet_and_counts_when_cut() {
    for (link, frame) in wrapped(&ip(9, b"one")) {
        let cut = Vec::from_iter((0..frame.len()).map(|len| frame[..len].to_vec()));
        read(&pcap(link, &[frame])).is(&[b"one"], [0; 3]);
        let outcome = read(&pcap(link, &cut));
        assert_eq!(outcome.drops[1] + outcome.undecoded, cut.len() as u64, "{link} {outcome:?}");
    }
}

#[test]
fn a_fragmented_tunnel_may_carry_fragments() {
    let whole = udp(9, &[7; 16]);
    let frames =
        [piece4(1, 0, false, &whole[..16]), piece4(1, 16, true, &whole[16..])].map(|inner| {
            let gre = [&[0, 0, 8, 0], &inner[..]].concat();
            let id = inner.len() as u16;
            [piece4(id, 0, false, &gre[..8]), piece4(id, 8, true, &gre[8..])]
                .map(|ip| with_protocol(47, ip))
        });
    read(&pcap(RAW, frames.as_flattened())).is(&[&[7; 16]], [0; 3]);
}

#[test]
fn two_vlans_may_use_the_same_addresses_and_identifiers() {
    let piece = |(vlan, at): (u8, usize)| {
        let piece = piece4(1, at, at == 16, &udp(9, &[vlan; 24])[at..][..16]);
        ethernet(0x8100, &[&[0, vlan, 8, 0], &piece])
    };
    read(&pcap(1, &[(1, 0), (2, 0), (1, 16), (2, 16)].map(piece)))
        .is(&[&[1; 24], &[2; 24]], [0; 3]);
}

#[test]
fn what_gives_no_packet_is_named_and_is_a_drop_if_it_may_hide_udp() {
    let over_ip = [in_ip(6, &[]), in_ip(6, &[]), in_ip(50, &[]), ip(9, b"one")];
    let mut frames = over_ip.map(|ip| ethernet(0x800, &[&ip])).to_vec();
    frames.extend([ethernet(0x806, &[]), ethernet(0x88b5, &[])]);
    let outcome = drain(Reader::new(&pcap(1, &frames)[..]).map(|reader| reader.port_filter([10])));
    let names = ["2 TCP", "1 IPsec ESP", "1 UDP to other ports", "1 ARP", "1 EtherType 0x88b5"];
    assert_eq!((outcome.skipped, outcome.undecoded), (names.map(String::from).to_vec(), 2));

    let many =
        read(&pcap(1, &Vec::from_iter((0x7000..0x7064).map(|number| ethernet(number, &[])))));
    assert_eq!(many.skipped[32..], ["68 other protocols"]);
}
