//! Slots: joined packets, kept packets, and drops.

use verbstream::{ErrorKind, Message, RecvQueue};
use verbstream_tests::*;

use crate::support::*;

on_each_runtime!(
    any_mix_of_lengths_arrives_whole_through_any_slots,
    a_steady_stream_of_joined_packets_is_not_copied,
    kept_packets_go_back_in_any_order_and_never_stall_the_queue,
    waiting_for_more_than_the_slots_hold_is_bounded,
    a_packet_longer_than_a_slot_is_counted,
    every_packet_is_received_or_counted,
);

/// Sends `payload` as one write that the kernel cuts into packets of `len`, the last of them shorter.
fn send_joined(rx: &RecvQueue, payload: &[u8], len: usize) {
    use std::os::fd::AsRawFd;
    let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let len = len as libc::c_int;
    // SAFETY: the kernel reads one `int`.
    #[expect(unsafe_code)]
    let set = unsafe {
        let (value, size) = ((&raw const len).cast(), size_of_val(&len) as _);
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_UDP, libc::UDP_SEGMENT, value, size)
    };
    assert_eq!(set, 0);
    socket.send_to(payload, destinations(rx)[0]).unwrap();
}

async fn any_mix_of_lengths_arrives_whole_through_any_slots() {
    let mut seed = 1_u64;
    let mut below = |bound: usize| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed >> 33) as usize % bound
    };
    for (slots, slot_size) in
        [(1, 1000), (2, 1500), (7, 900), (50, 2048), (8192, 9000), (3, 65_535)]
    {
        let mut rx = kernel().slots(slots).slot_size(slot_size).bind(LOOPBACK).await.unwrap();
        let (mut too_long, mut kept) = (0, Vec::new());
        for round in 0..150 {
            let mut expected = Vec::new();
            for train in 0..=below(4) {
                let len = [1, 64, 450, 900, 901, 1000][below(6)];
                let payload = patterned(round * 4 + train as u64, 1 + below(len * 40));
                send_joined(&rx, &payload, len);
                too_long += payload.chunks(len).filter(|packet| packet.len() > slot_size).count();
                let fitting = payload.chunks(len).filter(|packet| packet.len() <= slot_size);
                expected.extend(fitting.map(Vec::from));
            }
            let mut expected = expected.into_iter();
            while expected.len() > 0 {
                for packet in &rx.next_batch(1 + below(50)).await.unwrap().unwrap() {
                    let sent = expected.next().expect("too many came");
                    assert!(packet == sent, "round {round}, {slots} slots: {packet:?}");
                    if below(20) == 0 {
                        kept.push((packet.to_message(), sent));
                    }
                }
            }
            kept.retain(|(packet, sent)| {
                assert!(packet == sent, "a kept packet changed");
                below(2) == 0
            });
        }
        assert_eq!((rx.waiting().unwrap(), rx.stats().drops.too_long), (0, too_long as u64));
    }
}

async fn a_steady_stream_of_joined_packets_is_not_copied() {
    let mut rx = kernel().bind(LOOPBACK).await.unwrap();
    for count in [40, 40, 1, 20, 40] {
        send_joined(&rx, &Vec::from_iter((0..count).flat_map(|n| patterned(n, 1472))), 1472);
        expect_numbers(&mut rx, 0..count).await;
        // Of the first, whose length was not known, six fitted in its slot.
        assert_eq!(rx.stats().copied, 34);
    }
}

async fn kept_packets_go_back_in_any_order_and_never_stall_the_queue() {
    let (tx, mut rx) = pair(kernel().slots(8).slot_size(64)).await;
    let mut keep = async |n: u64| {
        send(&tx, n..n + 1, 64).await;
        let batch = rx.next_batch(1).await.unwrap().unwrap();
        let packet = batch.iter().next().unwrap();
        let owned = packet.to_message();
        (owned.as_ptr() == packet.as_ptr(), owned)
    };
    let mut kept: Vec<(bool, Message)> = Vec::new();
    for n in 0..20 {
        kept.push(keep(n).await);
    }
    assert_eq!(kept.iter().filter(|(is_lent, _)| *is_lent).count(), 4);
    kept.remove(2);
    kept.remove(0);
    for (n, is_lent) in [(20, true), (21, true), (22, false)] {
        kept.push(keep(n).await);
        assert_eq!(kept.last().unwrap().0, is_lent);
    }
    drop(rx);
    let numbers = [1].into_iter().chain(3..23);
    assert!(kept.into_iter().map(|(_, packet)| packet).eq(numbers.map(|n| patterned(n, 64))));
}

async fn waiting_for_more_than_the_slots_hold_is_bounded() {
    for offload in [true, false] {
        let config = kernel().slots(4).slot_size(500).udp_offload(offload);
        let (tx, mut rx) = pair(config.clone()).await;
        send(&tx, 0..100, 200).await;
        assert_eq!(
            numbers(&rx.next_batch_exact(100).await.unwrap().unwrap()),
            Vec::from_iter(0..100)
        );

        let (tx, mut rx) = pair(config.spill_limit(2000)).await;
        send(&tx, 0..100, 200).await;
        let error = rx.next_batch_exact(100).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Overflow);
        expect_numbers(&mut rx, 0..100).await;
    }
}

async fn a_packet_longer_than_a_slot_is_counted() {
    for config in [kernel().slot_size(100), kernel().max_message_size(100)] {
        let mut rx = config.bind(LOOPBACK).await.unwrap();
        let tx = sender(kernel(), destinations(&rx)[0]).await;
        send(&tx, 10..13, 101).await;
        send(&tx, 13..14, 65_507).await;
        send(&tx, 0..2, 100).await;
        expect_numbers(&mut rx, 0..2).await;
        assert_eq!((rx.stats().drops.too_long, rx.stats().drops.total()), (4, 4));
    }
}

async fn every_packet_is_received_or_counted() {
    for slots in [2, 64] {
        let mut rx = kernel().slots(slots).socket_buffer(20_000).bind(LOOPBACK).await.unwrap();
        let tx = sender(kernel().udp_offload(false), destinations(&rx)[0]).await;
        for sent in [500, 1000] {
            send(&tx, 0..500, 64).await;
            // No later packet brings the news.
            while rx.stats().messages + rx.stats().drops.no_room < sent {
                rx.next_batch(64).await.unwrap();
            }
            let stats = rx.stats();
            assert!(stats.drops.no_room > sent / 2 && stats.messages + stats.drops.total() == sent);
        }
    }
}
