//! Groups.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use verbstream::{Config, Drops, ErrorKind, RecvQueue, SendQueue};
use verbstream_tests::*;

use crate::support::*;

lab_tests!(
    every_member_gets_each_datagram_over_ipv4_and_ipv6,
    a_member_gets_only_its_own_group_and_port,
    a_datagram_above_a_members_limit_is_counted,
    a_group_needs_a_route_or_a_local_address,
);

const GROUP: Ipv4Addr = Ipv4Addr::new(239, 1, 2, 3);

fn member() -> Config {
    Config::new().local_addr(lab::server_ip().into()).queue_depth(8)
}

async fn every_member_gets_each_datagram_over_ipv4_and_ipv6() {
    let versions: [[IpAddr; 3]; 2] = [
        [GROUP, lab::client_ip(), lab::server_ip()].map(Into::into),
        ["ff15::123".parse().unwrap(), lab::CLIENT_V6, lab::SERVER_V6].map(Into::into),
    ];
    for [group, from, on] in versions {
        let config = member().local_addr(on);
        let mut first = config.bind(ud(group, 0)).await.unwrap();
        let addr = first.local_addr().unwrap();
        let mut second = config.bind(&addr).await.unwrap();
        let tx = sender(from, &addr).await;
        tx.send(&patterned(7, MTU)).await.unwrap();
        for rx in [&mut first, &mut second] {
            let message = rx.recv().await.unwrap().unwrap();
            assert_eq!(message, patterned(7, MTU));
            assert_eq!(message.source().unwrap().ip(), from);
            assert_eq!(message.destination(), Some(SocketAddr::new(group, port(rx))));
        }
        drop(first);
        queue(&tx, 0..3).await;
        expect_numbers(&mut second, 0..3).await;
    }
}

async fn a_member_gets_only_its_own_group_and_port() {
    let places = [ud(GROUP, 7001), ud(GROUP, 7002), ud([239, 1, 2, 4], 7001)];
    let mut members = Vec::new();
    for place in &places {
        members.push((sender(lab::client_ip(), place).await, member().bind(place).await.unwrap()));
    }
    // More rounds than slots, so those that another port's datagrams took must have come back.
    for n in 0..30 {
        let (tx, rx) = &mut members[n as usize % 3];
        queue(tx, n..n + 1).await;
        expect_numbers(rx, n..n + 1).await;
    }
    for (_, rx) in &mut members {
        assert_eq!((rx.waiting().unwrap(), rx.stats().drops), (0, Drops::default()));
    }
}

async fn a_datagram_above_a_members_limit_is_counted() {
    let mut rx = member().max_message_size(100).bind(ud(GROUP, 7003)).await.unwrap();
    let tx = sender(lab::client_ip(), ud(GROUP, 7003)).await;
    for n in 0..10 {
        tx.send_batch([patterned(99, 101), patterned(n, 100)]).await.unwrap();
        expect_numbers(&mut rx, n..n + 1).await;
    }
    assert_eq!((rx.stats().drops.too_long, rx.stats().drops.total()), (10, 10));
}

async fn a_group_needs_a_route_or_a_local_address() {
    let addr = ud([239, 9, 9, 9], 7004);
    let errors =
        [RecvQueue::bind(&addr).await.unwrap_err(), SendQueue::connect(&addr).await.unwrap_err()];
    for error in errors {
        assert_error(&error, ErrorKind::NoDevice, &["239.9.9.9", "Config::local_addr"]);
    }
    lab::configure("ip route add 239.9.9.9 dev lab1 src 192.0.2.2");
    let rx = RecvQueue::bind(&addr).await;
    lab::configure("ip route change 239.9.9.9 dev lab0 src 192.0.2.1");
    let tx = SendQueue::connect(&addr).await;
    lab::configure("ip route del 239.9.9.9");
    queue(&tx.unwrap(), 0..3).await;
    expect_numbers(&mut rx.unwrap(), 0..3).await;
}
