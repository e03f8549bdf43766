//! Addresses, settings and the choice of path.

use verbstream::{Addr, Config, ErrorKind, Listener, RecvQueue, SendQueue, UdpPath};
use verbstream_tests::*;

use crate::support::*;

on_each_runtime!(
    a_queue_says_which_path_it_uses_and_why,
    settings_out_of_range_are_named,
    a_sender_needs_one_real_destination,
    a_port_in_use_is_refused_and_a_watcher_learns_of_the_drop,
);

#[test]
fn an_address_prints_as_it_was_written() {
    for text in [
        "udp://feed.example:1",
        "udp://0.0.0.0:1,[::]:2,192.0.2.1@232.1.1.1:3,[fd00::1]@[ff35::1]:4",
        "udp://127.0.0.1:1,127.0.0.1:0,127.0.0.1:0",
    ] {
        let addr: Addr = text.parse().unwrap();
        assert_eq!((addr.to_string().as_str(), addr.port()), (text, Some(1)));
    }
}

#[test]
fn a_malformed_address_is_refused_with_the_form_to_use() {
    let many: Vec<_> = (1..=257).map(|port| format!("127.0.0.1:{port}")).collect();
    for (rest, remedy) in [
        ("", "HOST:PORT"),
        ("127.0.0.1:1,", "HOST:PORT"),
        ("127.0.0.1:1,127.0.0.1:1", "twice"),
        ("232.1.1.1:1,192.0.2.1@232.1.1.1:1", "twice"),
        ("192.0.2.1@192.0.2.2:1", "only a multicast group"),
        ("232.1.1.2@232.1.1.1:1", "SOURCE@GROUP:PORT"),
        ("[fd00::1]@232.1.1.1:1", "IP version"),
        (&many.join(","), "256"),
    ] {
        let error = format!("udp://{rest}").parse::<Addr>().unwrap_err();
        assert_error(&error, ErrorKind::InvalidAddress, &[remedy]);
    }
}

async fn a_queue_says_which_path_it_uses_and_why() {
    let rx = RecvQueue::bind(LOOPBACK).await.unwrap();
    let binding = rx.udp().unwrap();
    assert_eq!((binding.path(), rx.capacity()), (UdpPath::Kernel, 8192));
    assert!(binding.to_string().starts_with("the kernel path: the verbs path cannot"), "{binding}");

    let rx = kernel().socket_buffer(100_000).slots(5).bind(LOOPBACK).await.unwrap();
    let binding = rx.udp().unwrap();
    assert!(binding.reason().contains("udp_path"), "{binding}");
    assert_eq!((binding.socket_buffer(), rx.capacity()), (Some(100_000), 5));

    let verbs = Config::new().udp_path(UdpPath::Verbs);
    let error = verbs.bind(LOOPBACK).await.unwrap_err();
    assert!(error.to_string().starts_with("udp://127.0.0.1:"), "{error}");
    let error = verbs.sender(rx.local_addr().unwrap()).await.unwrap_err();
    assert_error(&error, ErrorKind::Unsupported, &["udp_path"]);
}

async fn settings_out_of_range_are_named() {
    for (config, name) in [
        (kernel().slots(0), "slots"),
        (kernel().slots(usize::MAX), "slots"),
        (kernel().slot_size(0), "slot_size"),
        (kernel().slot_size(65_536), "slot_size"),
        (kernel().socket_buffer(1 << 30), "socket_buffer"),
        (kernel().packets_per_second(0), "packets_per_second"),
        (kernel().bytes_per_second(0), "bytes_per_second"),
        (kernel().interface("no-such-link"), "no-such-link"),
        (kernel().interface("a\0b"), "interface"),
    ] {
        assert_error(&config.bind(LOOPBACK).await.unwrap_err(), ErrorKind::InvalidInput, &[name]);
    }
}

async fn a_sender_needs_one_real_destination() {
    for (addr, remedy) in [(LOOPBACK, "port 0"), ("udp://127.0.0.1:0,[::1]:0", "one destination")] {
        let error = SendQueue::connect(addr).await.unwrap_err();
        assert_error(&error, ErrorKind::InvalidAddress, &[remedy]);
    }
    let error = Listener::bind(LOOPBACK).await.unwrap_err();
    assert_error(&error, ErrorKind::InvalidAddress, &["RecvQueue::bind"]);
}

async fn a_port_in_use_is_refused_and_a_watcher_learns_of_the_drop() {
    let rx = kernel().bind(LOOPBACK).await.unwrap();
    let (addr, watcher) = (rx.local_addr().unwrap(), rx.watcher());
    assert_error(&kernel().bind(&addr).await.unwrap_err(), ErrorKind::AddrInUse, &["udp://"]);
    let waiting = Parked::new(watcher.wait_for(1)).await;
    drop(rx);
    assert_eq!(waiting.woken().await.unwrap_err().kind(), ErrorKind::Closed);
}
