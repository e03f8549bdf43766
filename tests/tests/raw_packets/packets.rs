//! Which frames reach a queue, and what becomes of each.

use std::net::UdpSocket;
use std::time::SystemTime;

use verbstream::{Config, RecvQueue, UdpPath, Wait};
use verbstream_tests::Parked;

use crate::card::{Arrival, Card};
use crate::frames::Packet;
use crate::rig::{INTERFACE, WIRE};
use crate::support::{ADDRESS, LOCAL, bind, expect, ip, numbered, send, verbs};
use crate::wire::{Wire, index_of};

on_test_device![
    a_rule_takes_its_destination_and_nothing_near_it,
    a_packet_has_its_addresses_and_its_time,
    a_frame_of_the_whole_mtu_fits_under_two_tags,
    drops_are_counted_by_cause_and_their_slots_come_back,
    checksums_are_checked_unless_the_card_vouches_for_them,
    packets_that_go_past_the_card_are_delivered,
];

/// No room, too long, malformed and fragment.
fn drops(rx: &RecvQueue) -> [u64; 4] {
    let drops = rx.stats().drops;
    [drops.no_room, drops.too_long, drops.malformed, drops.fragment]
}

async fn a_rule_takes_its_destination_and_nothing_near_it(card: Card) {
    let address = "udp://192.0.2.1:7000,[fd00::1]:7001,239.129.2.3:7002,[ff15::1:2]:7003,\
                   192.0.2.2@232.1.1.1:7004,[fd00::2]@[ff35::9]:7005";
    let mut rx = verbs().bind(address).await.unwrap();
    let to = |destination| Packet::new(destination, "");
    let ours = [
        to("192.0.2.1:7000").sent_by("198.51.100.9:1"),
        to("[fd00::1]:7001").sent_by("[fd99::9]:1"),
        to("239.129.2.3:7002"),
        to("[ff15::1:2]:7003"),
        to("232.1.1.1:7004"),
        to("[ff35::9]:7005"),
    ];
    let near = [
        to("192.0.2.1:7001"),
        to("192.0.2.3:7000"),
        Packet { mac: [2, 0, 0, 0, 0, 9], ..to("192.0.2.1:7000") },
        to("[fd00::1]:7000"),
        to("[fd01::1]:7001"),
        // These two share a hardware address with a group of ours.
        to("239.1.2.3:7002"),
        to("[ff18::1:2]:7003"),
        to("232.1.1.1:7004").sent_by("192.0.2.3:5000"),
        to("[ff35::9]:7005").sent_by("[fd00::3]:5000"),
    ];
    for (packets, arrival) in [(&ours[..], Arrival::Received), (&near, Arrival::Unmatched)] {
        for packet in packets {
            assert_eq!(card.inject(&packet.frame()), arrival, "{packet:?}");
        }
    }
    let mut tcp = numbered(0);
    tcp[23] = 6;
    assert_eq!(card.inject(&tcp), Arrival::Unmatched);
    let batch = rx.try_next_batch(64).unwrap();
    let got: Vec<_> = batch.iter().map(|packet| (packet.source(), packet.destination())).collect();
    assert_eq!(got, ours.map(|packet| (Some(packet.source), Some(packet.destination))));
}

async fn a_packet_has_its_addresses_and_its_time(card: Card) {
    let mut rx = verbs().bind("udp://[fe80::1]:7000").await.unwrap();
    let before = SystemTime::now();
    card.inject(&Packet::new("[fe80::1]:7000", "hello").sent_by("[fe80::2]:9").frame());
    let message = rx.recv().await.unwrap().unwrap();
    assert!((before..=SystemTime::now()).contains(&message.timestamp().unwrap()));
    let scoped = |ip, port| format!("[{ip}%{}]:{port}", index_of(INTERFACE)).parse().ok();
    assert_eq!(message.source(), scoped("fe80::2", 9));
    assert_eq!(message.destination(), scoped("fe80::1", 7000));
    assert_eq!(&*message, b"hello");
}

async fn a_frame_of_the_whole_mtu_fits_under_two_tags(card: Card) {
    // At 1,515 and two tags, a frame is one byte over a whole number of cache lines.
    for mtu in [1515, 9000] {
        ip(&format!("link set dev card0 mtu {mtu}"));
        let mut rx = bind(2).await;
        let payload: Vec<_> = (0..mtu - 28).map(|at| at as u8).collect();
        let tags = &[0x88, 0xa8, 0, 4, 0x81, 0, 0, 5];
        card.inject(&Packet { tags, ..Packet::new(LOCAL, &*payload) }.frame());
        assert_eq!(*rx.recv().await.unwrap().unwrap(), payload[..]);
    }
}

async fn drops_are_counted_by_cause_and_their_slots_come_back(card: Card) {
    let config = verbs().slots(8).slot_size(100);
    let mut rx = config.bind(&*format!("{ADDRESS},[fd00::1]:7000")).await.unwrap();
    let sized = |len| Packet::new(LOCAL, vec![1; len]).frame();
    let first_fragment = |to| Packet::new(to, [1; 90]).fragments(48).remove(0);
    let mut udp_longer_than_ip = sized(40);
    udp_longer_than_ip[39] += 1;
    let bad = [
        sized(101),
        sized(100)[..80].to_vec(),
        sized(100)[..40].to_vec(),
        udp_longer_than_ip,
        first_fragment(LOCAL),
        first_fragment("[fd00::1]:7000"),
    ];
    for round in 1..=3 {
        for frame in bad.iter().chain([&sized(100)]) {
            assert_eq!(card.inject(frame), Arrival::Received);
        }
        let batch = rx.try_next_batch(8).unwrap();
        assert!(batch.iter().eq([[1; 100]]));
        batch.release();
        assert_eq!(drops(&rx), [0, round, 3 * round, 2 * round]);
    }
    send(card, 0..8);
}

async fn checksums_are_checked_unless_the_card_vouches_for_them(card: Card) {
    let mut rx = verbs().bind(&*format!("{ADDRESS},[fd00::1]:7000")).await.unwrap();
    let changed = |to, at: usize, bytes: &[u8]| {
        let mut frame = Packet::new(to, [7; 33]).frame();
        frame[at..at + bytes.len()].copy_from_slice(bytes);
        frame
    };
    let v6 = "[fd00::1]:7000";
    let mut malformed = 0;
    for (what, frame, vouch, is_delivered) in [
        ("the last byte", changed(LOCAL, 74, &[8]), false, false),
        ("the time to live", changed(LOCAL, 22, &[1]), false, false),
        ("no checksum", changed(LOCAL, 40, &[0, 0]), false, true),
        ("the card's word", changed(LOCAL, 74, &[8]), true, true),
        ("the last byte over IPv6", changed(v6, 94, &[8]), true, false),
        ("no checksum over IPv6", changed(v6, 60, &[0, 0]), false, false),
    ] {
        assert_eq!(card.inject_vouching(&frame, vouch), Arrival::Received);
        malformed += u64::from(!is_delivered);
        assert_eq!(rx.try_recv().is_ok(), is_delivered, "{what}");
        assert_eq!(drops(&rx), [0, 0, malformed, 0], "{what}");
    }
}

async fn packets_that_go_past_the_card_are_delivered(card: Card) {
    let (wire, local) = (Wire::new(WIRE), UdpSocket::bind("192.0.2.1:0").unwrap());
    for wait in [Wait::Sleep, Wait::Adaptive, Wait::Busy] {
        let mut rx = Config::new().slots(8).wait(wait).bind(ADDRESS).await.unwrap();
        assert_eq!(rx.udp().unwrap().path(), UdpPath::Verbs);
        // As through another port of a bond, and many times the slots.
        for round in 0..30 {
            let receive = Parked::new(expect(&mut rx, round..round + 1)).await;
            wire.send(&numbered(round));
            receive.woken().await;
            send(card, round..round + 1);
            expect(&mut rx, round..round + 1).await;
        }
        // A card may match no fragment at all, and the kernel then puts them together.
        Packet::new(LOCAL, [1; 2000]).fragments(1480).iter().for_each(|frame| wire.send(frame));
        assert_eq!(*rx.recv().await.unwrap().unwrap(), [1; 2000]);

        local.send_to(b"from this machine", LOCAL).unwrap();
        // A task that never yields hears of nothing.
        let packet = std::iter::repeat_with(|| rx.try_recv()).find_map(Result::ok).unwrap();
        assert_eq!(
            (&*packet, packet.source()),
            (&b"from this machine"[..], local.local_addr().ok())
        );
        local.send_to(b"unwanted", LOCAL).unwrap();
        assert_eq!((rx.discard().unwrap().messages, drops(&rx)), (1, [0; 4]));
    }
}
