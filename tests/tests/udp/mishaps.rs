//! What real networks do: names, scopes, broadcasts, ICMP errors, and interfaces that come and go.

use std::net::{IpAddr, SocketAddr};
use std::process::Command;

use rustix::net::{AddressFamily, SendFlags, SocketType, ipproto, sendto, socket};
use verbstream::ErrorKind;
use verbstream_tests::*;

use crate::namespace::{each_in_a_namespace, ip};
use crate::support::*;

each_in_a_namespace!(
    every_receiver_of_a_broadcast_gets_it,
    a_scope_may_be_an_interfaces_name,
    a_name_meets_either_of_its_addresses,
    an_icmp_error_is_counted_and_costs_no_later_packet,
    a_firewalls_verdict_costs_only_its_packet,
    a_removed_interface_fails_its_receivers_after_what_had_arrived,
    a_receiver_outlasts_an_interface_that_is_down_and_a_sender_names_it,
    drops_are_exact_without_offload_and_a_lower_bound_with_it,
);

fn run_tool(program: &str, arguments: &[&str]) {
    let status = Command::new(program).args(arguments).status();
    assert!(
        status.is_ok_and(|status| status.success()),
        "{program} {arguments:?}; is it installed?"
    );
}

async fn every_receiver_of_a_broadcast_gets_it() {
    for addr in ["udp://192.0.2.255:7000", "udp://255.255.255.255:7000"] {
        let config = kernel().interface("eth0");
        let receivers = [kernel().bind(addr).await.unwrap(), config.bind(addr).await.unwrap()];
        send(&config.sender(addr).await.unwrap(), 0..3, 8).await;
        for mut rx in receivers {
            expect_numbers(&mut rx, 0..3).await;
        }
    }
}

async fn a_scope_may_be_an_interfaces_name() {
    ip("address add fe80::1/64 dev eth1 nodad");
    ip("-6 route add multicast ff00::/8 dev eth1 table local metric 2");
    for host in ["[fe80::1%eth1]", "[fe80::1%25eth1]", "[ff02::7%eth1]", "[ff15::7%eth1]"] {
        let mut rx = kernel().bind(format!("udp://{host}:0")).await.unwrap();
        let addr = format!("udp://{host}:{}", destinations(&rx)[0].port());
        assert_eq!(addr.parse::<verbstream::Addr>().unwrap().to_string(), addr);
        send(&kernel().sender(addr).await.unwrap(), 0..3, 8).await;
        expect_numbers(&mut rx, 0..3).await;
    }
    let error = kernel().bind("udp://[fe80::1%eth9]:0").await.unwrap_err();
    assert_error(&error, ErrorKind::InvalidAddress, &["eth9"]);
}

async fn a_name_meets_either_of_its_addresses() {
    let hosts = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&hosts, "127.0.0.1 both\n::1 both\n").unwrap();
    run_tool("mount", &["--bind", hosts.path().to_str().unwrap(), "/etc/hosts"]);
    for (at, to) in
        [("0.0.0.0", "both"), ("[::]", "both"), ("both", "127.0.0.1"), ("both", "[::1]")]
    {
        let mut rx = kernel().bind(format!("udp://{at}:0")).await.unwrap();
        let local = rx.local_addr().unwrap();
        let tx = kernel().sender(format!("udp://{to}:{}", local.port().unwrap())).await.unwrap();
        send(&tx, 0..20, 8).await;
        expect_numbers(&mut rx, 0..20).await;
        assert_eq!(tx.stats().rejected, 0);
        assert!(!local.to_string().contains(','), "a sender could not use {local}");
    }
}

/// Sends the ICMP error that starts with `head`, about a packet between these two.
fn report(head: [u8; 8], from: SocketAddr, to: SocketAddr) {
    let udp = [from.port(), to.port(), 16, 0].map(u16::to_be_bytes).concat();
    let (family, protocol, ip) = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let ip =
                [&[0x45, 0, 0, 36, 0, 0, 0x40, 0, 64, 17, 0, 0][..], &from.octets(), &to.octets()];
            (AddressFamily::INET, ipproto::ICMP, ip.concat())
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let ip = [&[0x60, 0, 0, 0, 0, 16, 17, 64][..], &from.octets(), &to.octets()];
            (AddressFamily::INET6, ipproto::ICMPV6, ip.concat())
        }
        _ => unreachable!(),
    };
    let mut report = [&head[..], &ip, &udp].concat();
    let sum: u32 =
        report.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word))).sum();
    report[2..4].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    let router = socket(family, SocketType::RAW, Some(protocol)).unwrap();
    sendto(&router, &report, SendFlags::empty(), &SocketAddr::new(from.ip(), 0)).unwrap();
}

async fn an_icmp_error_is_counted_and_costs_no_later_packet() {
    // Types and codes. The last of each is "packet too big".
    let v4 = [
        (3, 0),
        (3, 1),
        (3, 5),
        (11, 0),
        (3, 2),
        (3, 3),
        (3, 6),
        (3, 7),
        (3, 8),
        (3, 10),
        (3, 13),
        (12, 0),
        (3, 4),
    ];
    let v6 = [(1, 0), (1, 3), (3, 0), (1, 1), (1, 4), (1, 5), (1, 6), (4, 0), (2, 0)];
    for (host, errors) in [("192.0.2.2", &v4[..]), ("[fd00::2]", &v6[..])] {
        let mut rx = kernel().bind(format!("udp://{host}:0")).await.unwrap();
        let (to, tx) = (destinations(&rx)[0], sender(kernel(), destinations(&rx)[0]).await);
        send(&tx, 0..1, 1400).await;
        let from = rx.recv().await.unwrap().unwrap().source().unwrap();
        for &(kind, code) in errors {
            report([kind, code, 0, 0, 0, 0, 5, 0], from, to);
            send(&tx, 0..10, 1400).await;
            expect_numbers(&mut rx, 0..10).await;
        }
        tx.shutdown().await.unwrap();
        assert_eq!((tx.stats().rejected, tx.stats().dropped), (errors.len() as u64, 0));
    }
}

async fn a_firewalls_verdict_costs_only_its_packet() {
    let rule = "table inet wall { chain out { type filter hook output priority 0; \
                udp length > 100 drop; }; }";
    run_tool("nft", &[rule]);
    for host in ["127.0.0.1", "[::1]"] {
        let mut rx = kernel().bind(format!("udp://{host}:0")).await.unwrap();
        let tx = sender(kernel(), destinations(&rx)[0]).await;
        send(&tx, 0..3, 200).await;
        // Joined, these would be too long for it.
        send(&tx, 3..30, 64).await;
        expect_numbers(&mut rx, 3..30).await;
        tx.shutdown().await.unwrap();
        assert_eq!(tx.stats().dropped, 3);
    }
}

async fn a_removed_interface_fails_its_receivers_after_what_had_arrived() {
    ip("route add 239.0.0.0/8 dev eth0");
    let on_eth0 = kernel().interface("eth0");
    let mut idle = [
        kernel().bind("udp://239.1.1.1:1").await.unwrap(),
        kernel().bind("udp://[ff15::1]:1").await.unwrap(),
        on_eth0.bind("udp://0.0.0.0:2").await.unwrap(),
    ];
    let mut busy = on_eth0.bind("udp://239.1.1.1:3").await.unwrap();
    let mut elsewhere = kernel().interface("eth1").bind("udp://239.1.1.1:4").await.unwrap();
    let tx = on_eth0.sender("udp://239.1.1.1:3").await.unwrap();
    send(&tx, 0..3, 8).await;

    let waiting = Parked::new(futures::future::join_all(idle.iter_mut().map(|rx| rx.recv()))).await;
    ip("link delete eth0");
    ip("link add eth0 up type veth peer name eth0-end");
    for outcome in waiting.woken().await {
        assert_error(&outcome.unwrap_err(), ErrorKind::Io, &["eth0", "removed"]);
    }
    expect_numbers(&mut busy, 0..3).await;
    assert!(busy.recv().await.unwrap_err().is_fatal());
    let _ = tx.send(b"nowhere").await;
    assert_error(&tx.flush().await.unwrap_err(), ErrorKind::InvalidAddress, &["eth0", "removed"]);
    assert_eq!(elsewhere.waiting().unwrap(), 0);
}

async fn a_receiver_outlasts_an_interface_that_is_down_and_a_sender_names_it() {
    let (config, addr) = (kernel().interface("eth0"), "udp://239.1.1.1:7000");
    ip("link set eth0 down");
    let mut rx = config.bind(addr).await.unwrap();
    assert_error(
        &config.sender(addr).await.unwrap_err(),
        ErrorKind::InvalidAddress,
        &["eth0 is down"],
    );
    ip("link set eth0 up");
    send(&config.sender(addr).await.unwrap(), 0..3, 8).await;
    expect_numbers(&mut rx, 0..3).await;
}

async fn drops_are_exact_without_offload_and_a_lower_bound_with_it() {
    for offload in [false, true] {
        let mut rx =
            kernel().socket_buffer(8192).udp_offload(offload).bind(LOOPBACK).await.unwrap();
        send(&sender(kernel(), destinations(&rx)[0]).await, 0..640, 1000).await;
        let (kept, drops) = (rx.waiting().unwrap() as u64, rx.stats().drops);
        assert_eq!((drops.is_lower_bound, kept + drops.total() == 640), (offload, !offload));
    }
}
