//! Names with several addresses, crowds, and ports that are not what they seem.

use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use verbstream::{Config, Connection, ErrorKind, Listener};
use verbstream_proto::Hello;
use verbstream_tests::*;

use crate::links::{in_namespace, shell};

/// Gives a file of `/etc` this text, in the test's own namespace.
fn replace(file: &str, text: &str) {
    let new = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&new, text).unwrap();
    shell(&format!("mount --bind {} /etc/{file}", new.path().display()));
}

fn allow_descriptors(count: u64) {
    setrlimit(Resource::Nofile, Rlimit { current: Some(count), ..getrlimit(Resource::Nofile) })
        .unwrap();
}

#[test]
fn a_listener_takes_every_address_of_its_name_or_none() {
    in_namespace("dialling::a_listener_takes_every_address_of_its_name_or_none", async {
        replace("hosts", "127.0.0.1 both\n::1 both\n192.0.2.9 both\n");
        for scheme in ["tcp", "auto"] {
            let listener = Listener::bind(format!("{scheme}://both:0")).await.unwrap();
            let at = |host| format!("{scheme}://{host}:{}", listener.local_addr().port().unwrap());
            for host in ["127.0.0.1", "[::1]"] {
                let _client = Connection::connect(at(host)).await.unwrap();
                listener.accept().await.unwrap();
                let other = Listener::bind(format!("tcp://{host}:0")).await.unwrap();
                let taken = format!("{scheme}://both:{}", other.local_addr().port().unwrap());
                assert_eq!(Listener::bind(taken).await.unwrap_err().kind(), ErrorKind::AddrInUse);
            }
        }
    });
}

#[test]
fn a_silent_address_hides_no_other() {
    in_namespace("dialling::a_silent_address_hides_no_other", async {
        replace("hosts", "127.0.0.1 both\n::1 both\n");
        for (port, open, silent) in [(7001, "127.0.0.1", "[::1]"), (7002, "[::1]", "127.0.0.1")] {
            let _listener = Listener::bind(format!("tcp://{open}:{port}")).await.unwrap();
            // A socket whose backlog is full drops every SYN.
            let address = format!("{silent}:{port}").parse().unwrap();
            let socket =
                if port == 7001 { TcpSocket::new_v6() } else { TcpSocket::new_v4() }.unwrap();
            socket.bind(address).unwrap();
            let _full = (socket.listen(0).unwrap(), TcpStream::connect(address).await.unwrap());
            Config::new()
                .handshake_timeout(Duration::from_secs(3600))
                .connect(format!("tcp://both:{port}"))
                .await
                .unwrap();
        }
    });
}

#[test]
fn a_silent_name_server_is_blamed_and_holds_up_no_runtime() {
    in_namespace("dialling::a_silent_name_server_is_blamed_and_holds_up_no_runtime", async {
        // Longer than the test's deadline.
        replace("resolv.conf", "nameserver 127.0.0.1\noptions timeout:30 attempts:5\n");
        std::mem::forget(std::net::UdpSocket::bind("127.0.0.1:53").unwrap());
        let error = Config::new()
            .handshake_timeout(Duration::from_secs(1))
            .connect("tcp://server.example:7471")
            .await
            .unwrap_err();
        assert_error(&error, ErrorKind::TimedOut, &["name server", "server.example"]);
    });
}

#[test]
fn a_client_that_starts_first_leaves_the_port_free() {
    in_namespace("dialling::a_client_that_starts_first_leaves_the_port_free", async {
        shell("echo 50050 50057 >/proc/sys/net/ipv4/ip_local_port_range");
        for _ in 0..40 {
            assert_eq!(
                Connection::connect("tcp://127.0.0.1:50052").await.unwrap_err().kind(),
                ErrorKind::ConnectionRefused
            );
        }
        Listener::bind("tcp://127.0.0.1:50052").await.unwrap();
    });
}

#[test]
fn a_burst_of_slow_but_honest_clients_all_get_in() {
    in_namespace("dialling::a_burst_of_slow_but_honest_clients_all_get_in", async {
        const CLIENTS: usize = 400;
        for transport in [Transport::Tcp, Transport::Tls] {
            // So that the listener has places for few newcomers.
            allow_descriptors(256);
            let (tell, told) = tokio::sync::oneshot::channel();
            let server = std::thread::spawn(move || {
                run(Flavor::CurrentThread, async move {
                    let listener = transport.listen().await;
                    tell.send(listener.local_addr()).unwrap();
                    let peers = listener.into_recv_queue();
                    let mut joined = 0;
                    while joined < CLIENTS {
                        joined += usize::from(matches!(
                            peers.peers().unwrap().next_event().await,
                            Some(verbstream::PeerEvent::Joined { .. })
                        ));
                    }
                });
            });
            // The processor decides how long they take.
            let config = transport.client(usual()).handshake_timeout(Duration::from_secs(3600));
            let addr = told.await.unwrap();
            allow_descriptors(1024);
            let clients =
                Vec::from_iter((0..CLIENTS).map(|_| tokio::spawn(config.connect(addr.clone()))));
            // It runs once each of those has dialled.
            tokio::spawn(async { std::thread::sleep(Duration::from_millis(200)) });
            let clients = futures::future::try_join_all(clients).await.unwrap();
            clients.iter().for_each(|client| _ = client.as_ref().unwrap());
            tokio::task::spawn_blocking(|| server.join().unwrap()).await.unwrap();
        }
    });
}

#[test]
fn stalled_handshakes_keep_nobody_out() {
    in_namespace("dialling::stalled_handshakes_keep_nobody_out", async {
        allow_descriptors(1024);
        let moving = Hello { moves: true, ..Hello::new(4, MIB) }.encode();
        for (transport, scheme, start) in
            [(Transport::Tls, "tcp", &[0x16, 3, 1][..]), (Transport::Tcp, "auto", &moving)]
        {
            let config = transport.server(usual()).handshake_timeout(Duration::from_secs(3600));
            let (listener, mut stalled) =
                (config.listen(format!("{scheme}://127.0.0.1:0")).await.unwrap(), Vec::new());
            for _ in 0..300 {
                let mut stream =
                    TcpStream::connect(("127.0.0.1", listener.local_addr().port().unwrap()))
                        .await
                        .unwrap();
                stream.write_all(start).await.unwrap();
                stalled.push(stream);
            }
            transport.client(usual()).connect(listener.local_addr()).await.unwrap();
        }
    });
}

#[test]
fn a_forwarded_port_with_nobody_behind_it_says_so() {
    run(Flavor::CurrentThread, async {
        let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = proxy.local_addr().unwrap();
        tokio::spawn(async move { while proxy.accept().await.is_ok() {} });
        for (transport, scheme) in
            [(Transport::Tcp, "tcp"), (Transport::Tcp, "auto"), (Transport::Tls, "tcp")]
        {
            let error = transport
                .client(usual())
                .connect(format!("{scheme}://{address}"))
                .await
                .unwrap_err();
            assert_error(&error, ErrorKind::ConnectionRefused, &["forwarded", "listener"]);
        }
    });
}

#[test]
fn a_path_that_swallows_large_packets_fails() {
    in_namespace("dialling::a_path_that_swallows_large_packets_fails", async {
        shell(
            "ip link set lo mtu 9000 gso_max_segs 1
               nft 'add table ip path; add chain ip path in { type filter hook input priority 0; }
                    add rule ip path in ip length > 1500 drop'",
        );
        // The server never gives up, and its small messages arrive throughout.
        let (client, server) = Transport::Tcp
            .connect(Config::new().link_timeout(Duration::from_secs(2)), usual())
            .await;
        tokio::spawn(async move {
            let server = server;
            while server.tx.send(b"small").await.is_ok() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        });
        client.tx.send(&[0; 8 * KIB]).await.unwrap();
        assert_error(&client.tx.closed().await, ErrorKind::TimedOut, &["MTU"]);
    });
}
