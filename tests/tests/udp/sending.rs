//! The sender.

use std::net::UdpSocket;
use std::time::Duration;

use tokio::time::Instant;
use verbstream::{Config, ErrorKind};
use verbstream_tests::*;

use crate::support::*;

on_each_runtime!(
    an_ordinary_socket_gets_each_message_as_one_packet,
    a_message_leaves_with_no_further_call,
    the_longest_packet_arrives_and_a_longer_is_refused,
    a_missing_receiver_is_no_error,
    closed_waits_for_an_abort_or_a_shutdown,
);

async fn an_ordinary_socket_gets_each_message_as_one_packet() {
    for offload in [true, false] {
        let socket = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let tx = sender(kernel().udp_offload(offload), socket.local_addr().unwrap()).await;
        let lengths = [(0, 3), (8, 70), (9, 1), (8, 2), (1472, 5), (30_000, 3)];
        let lengths = lengths.into_iter().flat_map(|(len, count)| vec![len; count]);
        let sent: Vec<_> = (0..).zip(lengths).map(|(n, len)| patterned(n, len)).collect();
        tx.send_batch(&sent[..40]).await.unwrap();
        for message in &sent[40..] {
            tx.send(message).await.unwrap();
        }
        tx.shutdown().await.unwrap();
        let mut buffer = vec![0; 1 << 16];
        for message in sent {
            let len = socket.recv(&mut buffer).await.unwrap();
            assert!(buffer[..len] == message, "{len} bytes came for {}", message.len());
        }
    }
}

async fn a_message_leaves_with_no_further_call() {
    let (tx, mut rx) = pair(kernel()).await;
    for start in (0..30).step_by(3) {
        for n in start..start + 3 {
            tx.try_send(&numbered(n)).unwrap();
        }
        expect_numbers(&mut rx, start..start + 3).await;
    }
}

async fn the_longest_packet_arrives_and_a_longer_is_refused() {
    for (addr, longest) in [(LOOPBACK, 65_507), ("udp://[::1]:0", 65_527)] {
        let mut rx = kernel().slots(4).slot_size(65_535).bind(addr).await.unwrap();
        let tx = sender(kernel(), destinations(&rx)[0]).await;
        let error = tx.send(&vec![0; longest + 1]).await.unwrap_err();
        assert_error(&error, ErrorKind::MessageTooLarge, &[&longest.to_string()]);
        for n in 0..10 {
            send(&tx, n..n + 1, longest).await;
            assert!(rx.recv().await.unwrap().unwrap() == patterned(n, longest));
        }
    }
}

async fn a_missing_receiver_is_no_error() {
    // A connected socket holds its port, and the kernel refuses everyone else's packets.
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.connect(socket.local_addr().unwrap()).unwrap();
    let tx = sender(kernel().udp_offload(false), socket.local_addr().unwrap()).await;
    // Each refusal fails the next system call, so each packet gets a call of its own.
    for n in 0..10 {
        tx.send(&numbered(n)).await.unwrap();
        tx.flush().await.unwrap();
    }
    assert!(tx.shutdown().await.is_ok());
}

#[tokio::test]
async fn sends_that_pile_up_share_system_calls() {
    let (tx, mut rx) = pair(kernel()).await;
    for n in 0..100 {
        tx.try_send(&numbered(n)).unwrap();
    }
    expect_numbers(&mut rx, 0..100).await;
    assert_eq!(tx.stats().doorbells, 2);
}

/// How long 101 packets of 100 bytes take, after a pause of `idle`.
async fn paced(config: Config, idle: Duration) -> u128 {
    let (tx, mut rx) = pair(config).await;
    tokio::time::sleep(idle).await;
    let start = Instant::now();
    send(&tx, 0..101, 100).await;
    let taken = start.elapsed();
    expect_numbers(&mut rx, 0..101).await;
    taken.as_millis()
}

#[tokio::test(start_paused = true)]
async fn a_paced_sender_keeps_to_the_lower_of_its_rates() {
    let (now, minute) = (Duration::ZERO, Duration::from_secs(60));
    let (packets, bytes) = (kernel().packets_per_second(100), kernel().bytes_per_second(5000));
    assert_eq!(paced(packets.clone(), now).await, 1000);
    assert_eq!(paced(bytes.clone(), now).await, 2000);
    assert_eq!(paced(bytes.packets_per_second(100), now).await, 2000);
    assert_eq!(paced(kernel().packets_per_second(10_000), now).await, 10);
    // A pause saves up only so much.
    assert_eq!(paced(packets, minute).await, 996);
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_outlasts_close_timeout_while_paced_packets_leave() {
    let config = kernel().packets_per_second(10).close_timeout(Duration::from_secs(1));
    let (tx, mut rx) = pair(config).await;
    tx.send_batch((0..100).map(|n| patterned(n, 8))).await.unwrap();
    tx.shutdown().await.unwrap();
    expect_numbers(&mut rx, 0..100).await;
}

async fn closed_waits_for_an_abort_or_a_shutdown() {
    for aborts in [true, false] {
        let (tx, mut rx) = pair(kernel()).await;
        let closed = Parked::new(tx.closed()).await;
        send(&tx, 0..3, 8).await;
        match aborts {
            true => tx.abort(),
            false => tx.shutdown().await.unwrap(),
        }
        assert_eq!(closed.woken().await.kind(), ErrorKind::Closed);
        assert_eq!(tx.send(b"late").await.unwrap_err().kind(), ErrorKind::Closed);
        assert_eq!(tx.shutdown().await.is_err(), aborts);
        expect_numbers(&mut rx, 0..3).await;
        assert_eq!(rx.waiting().unwrap(), 0);
    }
}

crate::namespace::each_in_a_namespace!(a_routers_report_of_a_smaller_mtu_costs_no_later_packet);

async fn a_routers_report_of_a_smaller_mtu_costs_no_later_packet() {
    use rustix::net::{AddressFamily, SendFlags, SocketType, ipproto, sendto, socket};

    let receiver = tokio::net::UdpSocket::bind("192.0.2.2:7000").await.unwrap();
    let tx =
        sender(kernel().local_addr([192, 0, 2, 1].into()), receiver.local_addr().unwrap()).await;
    let mut buffer = [0; 2000];
    tx.send(&patterned(0, 1400)).await.unwrap();
    let (_, source) = receiver.recv_from(&mut buffer).await.unwrap();

    // "Fragmentation needed, MTU 1,000", about that packet's IP and UDP headers.
    let ip = [0x45, 0, 5, 148, 0, 0, 0x40, 0, 64, 17, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2];
    let ports = [source.port(), 7000].map(u16::to_be_bytes).concat();
    let mut report = [&[3, 4, 0, 0, 0, 0, 3, 232][..], &ip, &ports, &[5, 128, 0, 0]].concat();
    let sum: u32 =
        report.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word))).sum();
    report[2..4].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    let router = socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::ICMP)).unwrap();
    sendto(&router, &report, SendFlags::empty(), &source).unwrap();

    tx.send(&patterned(1, 1400)).await.unwrap();
    tx.flush().await.unwrap();
    let len = receiver.recv(&mut buffer).await.unwrap();
    assert!(buffer[..len] == *patterned(1, 1400));
}
