//! Groups, wildcards and links. A member hears a sender on its own interface.

use std::net::{IpAddr, SocketAddr};
use std::pin::pin;

use verbstream::{Config, ErrorKind, RecvQueue};
use verbstream_tests::*;

use crate::namespace::{each_in_a_namespace, ip};
use crate::support::*;

each_in_a_namespace!(
    groups_and_ports_of_both_versions_feed_one_queue,
    every_member_gets_a_copy_and_a_wildcard_none,
    a_source_specific_member_hears_only_its_sources,
    a_queue_hears_only_its_interface,
    a_wildcard_tells_which_address_was_sent_to,
    a_missing_route_or_address_is_named,
    packets_above_the_mtu_leave_without_gso,
    a_sender_waits_for_room_in_its_socket,
);

fn on(interface: &str) -> Config {
    kernel().interface(interface)
}

fn from(ip: &str) -> Config {
    kernel().local_addr(ip.parse().unwrap())
}

async fn say(config: Config, to: &str, n: u64) {
    send(&sender(config, to.parse().unwrap()).await, n..n + 1, 8).await;
}

async fn next(rx: &mut RecvQueue) -> (u64, IpAddr, SocketAddr) {
    let packet = rx.recv().await.unwrap().unwrap();
    (number(&packet), packet.source().unwrap().ip(), packet.destination().unwrap())
}

async fn groups_and_ports_of_both_versions_feed_one_queue() {
    let all = ["239.1.1.1:7000", "239.1.1.2:7000", "239.1.1.1:7001", "[ff15::1]:7000"];
    let mut rx = on("eth0").bind(format!("udp://{}", all.join(","))).await.unwrap();
    for (n, group) in (0..).zip(all) {
        let waiting = Parked::new(next(&mut rx)).await;
        say(on("eth0"), "239.1.1.3:7000", 99).await;
        say(on("eth0"), group, n).await;
        let (heard, _, destination) = waiting.woken().await;
        assert_eq!((heard, destination), (n, group.parse().unwrap()));
    }
    assert_eq!(rx.waiting().unwrap(), 0);
}

async fn every_member_gets_a_copy_and_a_wildcard_none() {
    let mut first = on("eth0").bind("udp://239.1.1.1:0").await.unwrap();
    let mut second = from("192.0.2.1").bind(first.local_addr().unwrap()).await.unwrap();
    let mut wildcard = kernel().bind("udp://0.0.0.0:7").await.unwrap();
    say(on("eth0"), "239.1.1.1:7", 0).await;
    say(from("192.0.2.2"), &destinations(&first)[0].to_string(), 1).await;
    say(kernel(), "127.0.0.1:7", 1).await;
    for rx in [&mut first, &mut second, &mut wildcard] {
        assert_eq!(next(rx).await.0, 1);
    }
}

async fn a_source_specific_member_hears_only_its_sources() {
    for (wanted, other, group) in
        [("192.0.2.1", "192.0.2.2", "232.1.1.1:7000"), ("fd00::1", "fd00::2", "[ff35::1]:7000")]
    {
        let mut one = on("eth0").bind(format!("udp://{wanted}@{group}")).await.unwrap();
        let both = format!("udp://{wanted}@{group},{other}@{group}");
        let mut both = on("eth0").bind(both).await.unwrap();
        say(from(other), group, 0).await;
        say(from(wanted), group, 1).await;
        assert_eq!(next(&mut one).await, (1, wanted.parse().unwrap(), group.parse().unwrap()));
        assert_eq!((both.wait_for(2).await.unwrap(), one.waiting().unwrap()), (2, 0));
    }
}

async fn a_queue_hears_only_its_interface() {
    let addr = "udp://239.1.1.1:7000";
    let (mut a, mut b) =
        (on("eth0").bind(addr).await.unwrap(), on("eth1").bind(addr).await.unwrap());
    for (n, interface) in [(0, "eth0"), (1, "eth1"), (2, "eth0")] {
        say(on(interface), "239.1.1.1:7000", n).await;
    }
    assert_eq!([next(&mut a).await.0, next(&mut a).await.0, next(&mut b).await.0], [0, 2, 1]);

    let mut unicast = on("eth1").bind("udp://0.0.0.0:7001").await.unwrap();
    say(kernel(), "127.0.0.1:7001", 0).await;
    say(kernel(), "198.51.100.1:7001", 1).await;
    assert_eq!(next(&mut unicast).await.0, 1);
}

async fn a_wildcard_tells_which_address_was_sent_to() {
    let mut rx = kernel().bind("udp://0.0.0.0:7000,[::]:7000").await.unwrap();
    for to in ["127.0.0.1:7000", "192.0.2.2:7000", "[::1]:7000", "[fd00::2]:7000"] {
        let to: SocketAddr = to.parse().unwrap();
        // Joined packets have the most to say about themselves.
        send(&sender(kernel(), to).await, 0..3, 8).await;
        for n in 0..3 {
            let (heard, source, destination) = next(&mut rx).await;
            assert_eq!((heard, source.is_ipv4(), destination), (n, to.is_ipv4(), to));
        }
    }
}

async fn a_missing_route_or_address_is_named() {
    let error = kernel().bind("udp://239.1.1.1:7000").await.unwrap_err();
    assert_error(&error, ErrorKind::InvalidAddress, &["239.1.1.1", "Config::interface"]);
    let error = kernel().sender("udp://203.0.113.1:7000").await.unwrap_err();
    assert_error(&error, ErrorKind::InvalidAddress, &["203.0.113.1", "route"]);
    let error = kernel().bind("udp://203.0.113.1:7000").await.unwrap_err();
    assert_error(&error, ErrorKind::InvalidAddress, &["address of this machine"]);
    let error = from("203.0.113.1").bind("udp://239.1.1.1:7000").await.unwrap_err();
    assert_error(&error, ErrorKind::InvalidInput, &["Config::local_addr"]);

    let tx = sender(kernel(), "198.51.100.9:7000".parse().unwrap()).await;
    ip("link delete eth1");
    let _ = tx.send(b"nowhere").await;
    let error = tx.flush().await.unwrap_err();
    assert!(error.is_fatal() && error.to_string().contains("cannot send"), "{error}");
}

async fn packets_above_the_mtu_leave_without_gso() {
    ip("link set lo mtu 1500");
    let (tx, mut rx) = pair(kernel()).await;
    send(&tx, 0..10, 4000).await;
    send(&tx, 10..20, 1000).await;
    expect_numbers(&mut rx, 0..20).await;
}

async fn a_sender_waits_for_room_in_its_socket() {
    // Packets for a neighbour that is not known stay in their socket's buffer.
    ip("ntable change name arp_cache dev eth1 retrans 60000");
    let config = kernel().socket_buffer(4096).udp_offload(false);
    let tx = sender(config, "198.51.100.9:7000".parse().unwrap()).await;
    let sending = pin!(send(&tx, 0..100, 1000));
    let sending = Parked::new(sending).await;
    ip("neighbour replace 198.51.100.9 lladdr 02:00:00:00:00:09 dev eth1");
    sending.woken().await;
}
