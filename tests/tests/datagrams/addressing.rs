//! Binding, finding a receiver, and the addresses on a message.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use verbstream::{Config, ErrorKind, Listener, RecvQueue, SendQueue};
use verbstream_tests::*;

use crate::support::*;

lab_tests!(
    each_message_names_its_sender_over_ipv4_and_ipv6,
    a_wildcard_receiver_hears_every_device,
    a_host_name_and_the_default_settings_are_enough,
    a_port_is_taken_until_its_queue_is_dropped,
    a_sender_with_no_receiver_is_told_why,
);

async fn each_message_names_its_sender_over_ipv4_and_ipv6() {
    let routes: [(IpAddr, IpAddr); 2] = [
        (lab::client_ip().into(), lab::server_ip().into()),
        (lab::CLIENT_V6.into(), lab::SERVER_V6.into()),
    ];
    for (from, to) in routes {
        let mut rx = RecvQueue::bind(ud(to, 0)).await.unwrap();
        let here = SocketAddr::new(to, port(&rx));
        let senders =
            [sender(from, ud(to, port(&rx))).await, sender(from, ud(to, port(&rx))).await];
        let mut sources = Vec::new();
        for tx in [&senders[0], &senders[1], &senders[0]] {
            tx.send(b"hello").await.unwrap();
            let batch = rx.next_batch(8).await.unwrap().unwrap();
            let message = batch.iter().next().unwrap();
            assert_eq!(message, b"hello");
            assert_eq!((message.destination(), message.immediate()), (Some(here), None));
            assert_eq!(message.to_message().source(), message.source());
            sources.push(message.source().unwrap());
        }
        assert!(sources.iter().all(|source| source.ip() == from && source.port() != 0));
        assert!(sources[0] == sources[2] && sources[0] != sources[1], "{sources:?}");
    }
}

async fn a_wildcard_receiver_hears_every_device() {
    let versions: [[IpAddr; 3]; 2] = [
        [Ipv4Addr::UNSPECIFIED, lab::client_ip(), lab::server_ip()].map(Into::into),
        [Ipv6Addr::UNSPECIFIED, lab::CLIENT_V6, lab::SERVER_V6].map(Into::into),
    ];
    for [any, first, second] in versions {
        let mut rx = Config::new().queue_depth(2).bind(ud(any, 0)).await.unwrap();
        let port = port(&rx);
        for (from, to) in [(first, second), (second, first), (first, second)] {
            // It sleeps before the device has a queue pair.
            let receiving = Parked::new(rx.recv()).await;
            let tx = sender(from, ud(to, port)).await;
            queue(&tx, 0..1).await;
            let message = receiving.woken().await.unwrap().unwrap();
            assert_eq!(message.destination(), Some(SocketAddr::new(to, port)));
            for n in 1..5 {
                queue(&tx, n..n + 1).await;
                assert_eq!(number(&rx.recv().await.unwrap().unwrap()), n);
            }
        }
    }
}

async fn a_host_name_and_the_default_settings_are_enough() {
    lab::configure(&format!("echo '{} datagrams.test' >>/etc/hosts", lab::server_ip()));
    let mut rx = RecvQueue::bind("rdma-ud://datagrams.test:0").await.unwrap();
    assert_eq!(
        (rx.local_addr().unwrap().ip(), rx.capacity()),
        (Some(lab::server_ip().into()), 512)
    );
    let tx = SendQueue::connect(format!("rdma-ud://datagrams.test:{}", port(&rx))).await.unwrap();
    queue(&tx, 0..3).await;
    expect_numbers(&mut rx, 0..3).await;
}

async fn a_port_is_taken_until_its_queue_is_dropped() {
    let (tx, mut rx) = pair(Config::new()).await;
    let (addr, port, watcher) = (rx.local_addr().unwrap(), port(&rx), rx.watcher());
    assert_error(&RecvQueue::bind(&addr).await.unwrap_err(), ErrorKind::AddrInUse, &["rdma-ud://"]);
    let _connections = Listener::bind(format!("rdma://{}:{port}", lab::server_ip())).await.unwrap();

    queue(&tx, 0..1).await;
    let _kept = rx.recv().await.unwrap();
    drop(rx);
    assert_eq!(watcher.waiting().unwrap_err().kind(), ErrorKind::Closed);
    let mut rx = RecvQueue::bind(&addr).await.unwrap();
    queue(&sender(lab::client_ip(), &addr).await, 1..2).await;
    expect_numbers(&mut rx, 1..2).await;
}

async fn a_sender_with_no_receiver_is_told_why() {
    let config = Config::new().local_addr(lab::client_ip().into());
    let refused = config.sender(ud(lab::server_ip(), 1)).await.unwrap_err();
    assert_error(&refused, ErrorKind::ConnectionRefused, &["192.0.2.2:1", "start the receiver"]);

    let hasty = config.clone().handshake_timeout(Duration::from_millis(100));
    let absent = hasty.sender("rdma-ud://192.0.2.99:7471").await.unwrap_err();
    assert_error(&absent, ErrorKind::TimedOut, &["192.0.2.99", "handshake_timeout"]);

    let mixed = config.sender(ud(lab::SERVER_V6, 1)).await.unwrap_err();
    assert_error(&mixed, ErrorKind::InvalidAddress, &["local_addr", "IP version"]);
}
