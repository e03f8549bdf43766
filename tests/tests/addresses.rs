//! Addresses: malformed ones, and each form of host that `rdma://` takes.

use std::net::IpAddr;

use verbstream::{Addr, Config, Connection, ErrorKind, Listener, RecvQueue, SendQueue};
use verbstream_tests::*;

/// Each with the part of its error that says what to write.
const MALFORMED: [(&str, &str); 19] = [
    ("", "shm://NAME"),
    ("orders", "rdma://HOST:PORT"),
    ("sctp://192.0.2.1:7471", "rdma://HOST:PORT"),
    ("shm://", "1 to 96 bytes"),
    ("shm://a\0b", "no control characters"),
    ("rdma://192.0.2.1", "HOST:PORT"),
    ("rdma://:7471", "0.0.0.0"),
    ("rdma://192.0.2.1:65536", "0 to 65535"),
    ("rdma://192.0.2.1:port", "0 to 65535"),
    ("rdma://fd00::1:7471", "brackets"),
    ("rdma://192.0.2.1/", "no port"),
    ("rdma://192.0.2.1:7471/orders", "slash"),
    ("udp://192.0.2.1:1,udp://192.0.2.1:2", "one scheme"),
    ("udp://192.0.2.1:1,", "one comma"),
    ("udp://192.0.2.1:1;192.0.2.1:2", "one comma"),
    ("udp://192.0.2.1:1 192.0.2.1:2", "one comma"),
    ("ud://192.0.2.1:7471", "rdma-ud://HOST:PORT"),
    ("rdma-ud://239.1.2.3", "HOST:PORT"),
    ("rdma-ud://ff15::1:7471", "brackets"),
];

#[test]
fn a_malformed_address_is_refused_with_the_form_to_use() {
    run(Flavor::CurrentThread, async {
        let too_long = format!("shm://{}", "x".repeat(97));
        for (text, remedy) in MALFORMED.into_iter().chain([(too_long.as_str(), "1 to 96 bytes")]) {
            let error = text.parse::<Addr>().expect_err(text);
            assert_eq!(error.kind(), ErrorKind::InvalidAddress);
            let said = error.to_string();
            assert!(said.contains(&format!("{text:?}")) && said.contains(remedy), "{said}");
        }
        let errors = [
            Listener::bind("orders").await.unwrap_err(),
            Connection::connect("orders").await.unwrap_err(),
        ];
        for error in errors {
            assert_error(&error, ErrorKind::InvalidAddress, &["orders", "shm://", "rdma://"]);
        }
    });
}

#[test]
fn an_address_prints_as_it_was_written() {
    let forms = [
        ("shm://orders", None),
        ("rdma://192.0.2.1:7471", Some(7471)),
        ("rdma://[fd00::1]:1", Some(1)),
        ("rdma://storage.example:65535", Some(65535)),
        ("rdma-ud://239.1.2.3:7471", Some(7471)),
        ("rdma-ud://[ff15::1]:2", Some(2)),
        ("rdma-ud://feed.example:3", Some(3)),
    ];
    for (text, port) in forms {
        let addr: Addr = text.parse().unwrap();
        assert_eq!((addr.to_string().as_str(), addr.port()), (text, port));
    }
}

#[test]
fn a_group_as_players_write_it_is_that_group() {
    assert_eq!(
        "udp://@239.1.1.1:5004".parse::<Addr>().unwrap().to_string(),
        "udp://239.1.1.1:5004"
    );
}

#[test]
fn a_slash_after_a_port_is_ignored() {
    let forms = [
        "rdma://192.0.2.1:7471/",
        "rdma://storage.example:7471//",
        "rdma-ud://[ff15::1]:2/",
        "udp://0.0.0.0:1/,192.0.2.1@232.1.1.1:2/",
    ];
    for text in forms {
        let (scheme, rest) = text.split_once("://").unwrap();
        let addr: Addr = format!("{text}\r\n").parse().unwrap();
        assert_eq!(addr.to_string(), format!("{scheme}://{}", rest.replace('/', "")));
    }
}

#[test]
fn a_slash_after_a_name_is_part_of_it_and_is_pointed_out() {
    run(Flavor::CurrentThread, async {
        let bare = Transport::Shm.free_address();
        let slashed = format!("{bare}/");
        for (bound, tried) in [(&bare, &slashed), (&slashed, &bare)] {
            let _listener = Listener::bind(bound).await.unwrap();
            let error = Connection::connect(tried).await.unwrap_err();
            assert_error(&error, ErrorKind::ConnectionRefused, &["slash", bound]);
            Connection::connect(bound).await.unwrap();
        }
        let error = Connection::connect(&bare).await.unwrap_err();
        assert!(!error.to_string().contains("slash"), "{error}");
    });
}

#[test]
fn an_address_for_another_call_names_that_call() {
    run(Flavor::CurrentThread, async {
        let datagrams = " RDMA-UD://192.0.2.1:7471\n";
        let mut errors = vec![
            (Listener::bind(datagrams).await.unwrap_err(), "`RecvQueue::bind`"),
            (Connection::connect(datagrams).await.unwrap_err(), "`SendQueue::connect`"),
        ];
        for addr in ["shm://orders", "rdma://192.0.2.1:7471"] {
            errors.push((RecvQueue::bind(addr).await.unwrap_err(), "`Listener::bind`"));
            errors.push((SendQueue::connect(addr).await.unwrap_err(), "`Connection::connect`"));
        }
        for (error, call) in errors {
            assert_error(&error, ErrorKind::InvalidAddress, &[call]);
        }
    });
}

#[test]
fn datagrams_cannot_be_sent_to_a_wildcard_or_to_port_zero() {
    run(Flavor::CurrentThread, async {
        for addr in ["rdma-ud://0.0.0.0:7471", "rdma-ud://[::]:7471", "rdma-ud://127.0.0.1:0"] {
            let error = SendQueue::connect(addr).await.unwrap_err();
            assert_error(&error, ErrorKind::InvalidAddress, &[addr, "local_addr()"]);
        }
    });
}

/// Listens on one host, connects to another name for it from rxe0, and passes a message.
fn connects(listen: String, connect: String, from: IpAddr) {
    for flavor in [Flavor::CurrentThread, Flavor::MultiThread] {
        let (listen, connect) = (format!("rdma://{listen}:0"), connect.clone());
        run(flavor, async move {
            let listener = Listener::bind(listen.as_str()).await.unwrap();
            let addr = format!("rdma://{connect}:{}", listener.local_addr().port().unwrap());
            let client = Config::new().local_addr(from).connect(addr.as_str()).await.unwrap();
            let server = listener.accept().await.unwrap();
            assert_eq!((client.device(), server.device()), (Some("rxe0"), Some("rxe1")));
            let (client, mut server) = (End::from(client), End::from(server));
            queue(&client.tx, 0..1).await;
            expect_numbers(&mut server.rx, 0..1).await;
        });
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_connects_over_ipv6() {
    let server = format!("[{}]", lab::SERVER_V6);
    connects(server.clone(), server, lab::CLIENT_V6.into());
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_connects_by_host_name() {
    lab::configure(&format!("echo '{} server.test' >>/etc/hosts", lab::server_ip()));
    connects("server.test".into(), "server.test".into(), lab::client_ip().into());
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_listens_on_the_wildcard_address() {
    connects("0.0.0.0".into(), lab::server_ip().to_string(), lab::client_ip().into());
}
