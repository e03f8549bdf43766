//! What is particular to TLS. The conformance and fan-in suites run on it too.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use verbstream::{Config, ErrorKind, PeerEvent};
use verbstream_tests::tls::{AUTHORITY, Authority, Identity, client, server};
use verbstream_tests::*;

const HOST: &str = "127.0.0.1";

fn mutual_server(identity: Identity) -> Config {
    usual().tls_server(server(identity, Some(AUTHORITY.certificate())))
}

fn client_as(identity: Option<Identity>) -> Config {
    usual().tls_client(client(identity, AUTHORITY.certificate()))
}

#[test]
fn each_mismatch_is_an_error_that_says_so_at_both_ends() {
    use ErrorKind::{Incompatible, PermissionDenied};
    run(Flavor::CurrentThread, async {
        let (good, unknown) =
            (|| AUTHORITY.issue(HOST, 3000), || Authority::new("another").issue(HOST, 3000));
        let expired = || AUTHORITY.issue(HOST, 2001);
        for scheme in ["tcp", "auto"] {
            for (listening, dialling, kind, word) in [
                (
                    mutual_server(AUTHORITY.issue("other.example", 3000)),
                    client_as(Some(good())),
                    PermissionDenied,
                    "name",
                ),
                (
                    mutual_server(unknown()),
                    client_as(Some(good())),
                    PermissionDenied,
                    "unknown authority",
                ),
                (mutual_server(expired()), client_as(Some(good())), PermissionDenied, "expired"),
                (
                    mutual_server(good()),
                    client_as(Some(unknown())),
                    PermissionDenied,
                    "unknown authority",
                ),
                (mutual_server(good()), client_as(Some(expired())), PermissionDenied, "expired"),
                (
                    mutual_server(good()),
                    client_as(None),
                    PermissionDenied,
                    "requires a certificate",
                ),
                (mutual_server(good()), usual(), Incompatible, "requires TLS"),
                (usual(), client_as(None), Incompatible, "speaks TLS"),
            ] {
                let listener = listening.listen(format!("{scheme}://{HOST}:0")).await.unwrap();
                let (addr, rx) = (listener.local_addr(), listener.into_recv_queue());
                assert_error(&dialling.connect(addr).await.unwrap_err(), kind, &[word]);
                match rx.peers().unwrap().next_event().await.unwrap() {
                    PeerEvent::Refused { error, .. } => assert_error(&error, kind, &[word]),
                    event => panic!("{event:?}"),
                }
            }
        }
    });
}

#[test]
fn admit_and_both_ends_see_the_chain_even_after_a_move() {
    run(Flavor::CurrentThread, async {
        for (scheme, transport) in
            [("tcp", verbstream::Transport::Tcp), ("auto", verbstream::Transport::Shm)]
        {
            let [ours, alice, mallory] =
                [HOST, "alice", "mallory"].map(|name| AUTHORITY.issue(name, 3000));
            let (server_chain, chain) = (ours.0.clone(), alice.0.clone());
            let admitted = chain.clone();
            let config = mutual_server(ours).admit(move |peer| {
                peer.certificates() == Some(&admitted) && peer.transport() == transport
            });
            let listener = config.listen(format!("{scheme}://{HOST}:0")).await.unwrap();
            let refused =
                client_as(Some(mallory)).connect(listener.local_addr()).await.unwrap_err();
            assert_error(&refused, ErrorKind::PermissionDenied, &["admit"]);
            let near = client_as(Some(alice)).connect(listener.local_addr()).await.unwrap();
            assert_eq!(near.peer_info().certificates(), Some(&server_chain[..]));
            assert_eq!(
                listener.accept().await.unwrap().peer_info().certificates(),
                Some(&chain[..])
            );
        }
    });
}

#[test]
fn nothing_falls_back_to_plain_text() {
    run(Flavor::CurrentThread, async {
        let (listening, dialling) = (Transport::Tls.server(usual()), client_as(None));
        assert_error(
            &dialling.listen("tcp://127.0.0.1:0").await.unwrap_err(),
            ErrorKind::InvalidInput,
            &["tls_server"],
        );
        assert_error(
            &listening.connect("tcp://127.0.0.1:1").await.unwrap_err(),
            ErrorKind::InvalidInput,
            &["tls_client"],
        );
        for error in [
            listening.listen("rdma://127.0.0.1:0").await.unwrap_err(),
            dialling.connect("rdma://127.0.0.1:1").await.unwrap_err(),
            listening.bind("udp://127.0.0.1:0").await.unwrap_err(),
            dialling.sender("udp://127.0.0.1:1").await.unwrap_err(),
            dialling.sender("rdma-ud://127.0.0.1:1").await.unwrap_err(),
        ] {
            assert_error(&error, ErrorKind::Unsupported, &["TLS"]);
        }
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn auto_moves_to_rdma_only_if_that_is_named() {
    use verbstream::Transport::{Rdma, Tcp};
    run(Flavor::CurrentThread, async {
        for (named, expected) in [(false, verbstream::Transport::Shm), (true, Rdma)] {
            let narrowed =
                |config: Config| if named { config.transports([Rdma, Tcp]) } else { config };
            let listener = narrowed(Transport::Tls.server(usual()))
                .listen(format!("auto://{}:0", lab::server_ip()))
                .await
                .unwrap();
            let dialling = Transport::Rdma.client(Transport::Tls.client(usual()));
            let near = narrowed(dialling.clone()).connect(listener.local_addr()).await.unwrap();
            assert_eq!(
                (near.transport(), near.peer_info().certificates().is_some()),
                (expected, true)
            );
            // This one sets no limit but that of TLS.
            assert_ne!(dialling.connect(listener.local_addr()).await.unwrap().transport(), Rdma);
        }
    });
}

#[test]
fn a_stream_that_is_cut_or_altered_is_never_eof_and_shows_no_message() {
    run(Flavor::CurrentThread, async {
        for (is_cut, kind) in [(true, ErrorKind::PeerLost), (false, ErrorKind::Protocol)] {
            let (listener, proxy) =
                (Transport::Tls.listen().await, TcpListener::bind((HOST, 0)).await.unwrap());
            let (addr, port) = (
                format!("tcp://{}", proxy.local_addr().unwrap()),
                listener.local_addr().port().unwrap(),
            );
            let relay = tokio::spawn(async move {
                let (mut from, mut back) = proxy.accept().await.unwrap().0.into_split();
                let (mut answers, mut to) =
                    TcpStream::connect((HOST, port)).await.unwrap().into_split();
                tokio::spawn(async move { tokio::io::copy(&mut answers, &mut back).await });
                let mut seen = Vec::new();
                while let (start @ ..30_000, Ok(1..)) =
                    (seen.len(), (&mut from).take(1000).read_buf(&mut seen).await)
                {
                    to.write_all(&seen[start..]).await.unwrap();
                }
                to.write_all(if is_cut { &[] } else { &[0; 20_000] }).await.unwrap();
                seen
            });
            let near = End::from(client_as(None).connect(addr).await.unwrap());
            let mut far = End::from(listener.accept().await.unwrap());
            near.tx.send_batch(std::iter::repeat_n(b"a secret".repeat(128), 64)).await.unwrap();
            near.tx.finish();
            let mut count = 0;
            let error = loop {
                match far.rx.recv().await {
                    Ok(message) => count += message.map(|_| 1).expect("it ended"),
                    Err(error) => break error,
                }
            };
            assert!(error.kind() == kind && count < 30, "{error} after {count}");
            assert!(!relay.await.unwrap().windows(8).any(|bytes| bytes == b"a secret"));
        }
    });
}

#[test]
fn a_client_that_was_dropped_verifies_nothing_and_dials_again() {
    run(Flavor::CurrentThread, async {
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let addr = format!("tcp://{}", socket.local_addr().unwrap());
        let listener = async {
            let (mut stream, mut bytes) = (socket.accept().await.unwrap().0, [0; 4 * KIB]);
            // To verify this would end the client's attempts.
            let stranger = server(Authority::new("other").issue(HOST, 2999), None);
            let mut session = rustls::ServerConnection::new(stranger).unwrap();
            let len = stream.read(&mut bytes).await.unwrap();
            session.read_tls(&mut &bytes[..len]).unwrap();
            session.process_new_packets().unwrap();
            session.write_tls(&mut stream.into_std().unwrap()).unwrap();
            socket.accept().await.unwrap()
        };
        tokio::select! {
            ended = client_as(None).connect(addr) => panic!("{ended:?}"),
            _ = listener => {}
        }
    });
}
