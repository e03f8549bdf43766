//! Clients that do not speak the protocol, or stop speaking it.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use verbstream::{Config, Connection, ErrorKind, Listener};
use verbstream_proto::{
    CONTROL_LEN, Control, HELLO_LEN, Hello, LOAN_TAG, LoanFrame, PoolMessage, Refusal,
    chunk_prefix, length_prefix,
};
use verbstream_tests::*;

const HELLO: Hello = Hello::new(4, MIB);

async fn stranger(listener: &Listener, bytes: &[u8]) -> TcpStream {
    let port = listener.local_addr().port().unwrap();
    let mut stream = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    stream.write_all(bytes).await.unwrap();
    stream
}

async fn expect_refusal(mut stream: TcpStream, refusal: Refusal) {
    let mut answer = [0; HELLO_LEN];
    stream.read_exact(&mut answer).await.unwrap();
    assert_eq!(answer, refusal.encode());
    assert!(!matches!(stream.read(&mut answer).await, Ok(1..)));
}

async fn expect_an_honest_peer_gets_in(listener: &Listener) {
    let client = End::from(Connection::connect(listener.local_addr()).await.unwrap());
    queue(&client.tx, 0..2).await;
    expect_numbers(listener.accept().await.unwrap().split().0, 0..2).await;
}

#[test]
fn another_protocol_is_refused_at_its_first_byte() {
    run(Flavor::CurrentThread, async {
        let listener = Transport::Tcp.listen().await;
        let (http, tls) = (b"GET / HTTP/1.1\r\nHost: example\r\n\r\n", [0x16, 3, 1, 2, 0, 1]);
        for bytes in [&http[..], b"x", &patterned(7, 4 * KIB)] {
            expect_refusal(stranger(&listener, bytes).await, Refusal::Incompatible).await;
        }
        expect_refusal(stranger(&listener, &tls).await, Refusal::NoTls).await;
        expect_an_honest_peer_gets_in(&listener).await;
    });
}

#[test]
fn a_hello_may_come_in_pieces_but_not_for_ever() {
    run(Flavor::CurrentThread, async {
        let (listener, hello) = (Transport::Tcp.listen().await, HELLO.encode());
        let (mut prompt, late) =
            (stranger(&listener, &hello[..9]).await, stranger(&listener, &hello[..9]).await);
        expect_an_honest_peer_gets_in(&listener).await;
        prompt.write_all(&hello[9..]).await.unwrap();
        listener.accept().await.unwrap();
        expect_refusal(late, Refusal::Late).await;
    });
}

#[test]
fn ten_thousand_silent_sockets_keep_no_honest_peer_out() {
    // In a process of its own, since it counts descriptors.
    crate::links::in_namespace(
        "strangers::ten_thousand_silent_sockets_keep_no_honest_peer_out",
        async {
            let limit = Some(1024);
            rustix::process::setrlimit(
                rustix::process::Resource::Nofile,
                rustix::process::Rlimit { current: limit, maximum: limit },
            )
            .unwrap();
            let config = Config::new().handshake_timeout(Duration::from_secs(3600));
            let listener = config.listen("tcp://127.0.0.1:0").await.unwrap();
            let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
            let before = descriptors();
            // Those that were turned away are closed, so that the usual limit on descriptors will do.
            let mut silent = std::collections::VecDeque::new();
            for count in 1..=10_000 {
                silent.push_back(stranger(&listener, b"").await);
                if silent.len() > 600 {
                    expect_refusal(silent.pop_front().unwrap(), Refusal::Late).await;
                }
                if count % 2_000 == 0 {
                    assert!(descriptors() <= before + silent.len() + 256 + 8);
                    expect_an_honest_peer_gets_in(&listener).await;
                }
            }
        },
    );
}

#[test]
fn a_peer_that_breaks_the_rules_fails_only_its_own_connection() {
    run(Flavor::CurrentThread, async {
        let listener = Transport::Tcp.listen().await;
        // A data packet of one record, which holds one empty message.
        let mut packet = [&length_prefix(64)[..], &[0; 64]].concat();
        (packet[8], packet[19], packet[22]) = (1, 1, 1);
        for (bytes, delivered, cause) in [
            ([&packet[..], &length_prefix(1 << 40)].concat(), 1, "impossible length"),
            ([&packet[..], &length_prefix(8), &[9; 8]].concat(), 1, "unknown kind"),
            (packet.repeat(200), 64, "without credit"),
        ] {
            let _stream = stranger(&listener, &[&HELLO.encode()[..], &bytes].concat()).await;
            let End { mut rx, tx } = listener.accept().await.unwrap().into();
            assert_error(&tx.closed().await, ErrorKind::Protocol, &[cause]);
            assert_eq!(rx.next_batch(1000).await.unwrap().unwrap().len(), delivered);
            assert_eq!(rx.recv().await.unwrap_err().kind(), ErrorKind::Protocol);
        }
        expect_an_honest_peer_gets_in(&listener).await;
    });
}

#[test]
fn a_peer_that_lies_about_a_loan_fails_its_connection() {
    run(Flavor::CurrentThread, async {
        let listener = Transport::Tcp.listen().await;
        let mut request = Control::default();
        request.pool = Some(PoolMessage::Request(MIB));
        let hello = [
            &Hello { pool_len: MIB, ..HELLO }.encode()[..],
            &length_prefix(CONTROL_LEN),
            &request.encode(),
        ]
        .concat();
        let bytes_of = |first: usize| [chunk_prefix(first * 4096, 8), numbered(7)].concat();
        let naming = |len| {
            let mut packet = [&length_prefix(64)[..], &[1, 0, 0, 0, 0, 0, 0, 0]].concat();
            packet.extend((1 << 48 | LOAN_TAG).to_le_bytes());
            packet.extend(LoanFrame { len, ..LoanFrame::default() }.encode());
            packet.resize(72, 0);
            packet
        };
        for (lie, cause) in [
            (bytes_of(256), "outside its pool"),
            (bytes_of(0), "still being read"),
            (naming(8), "still being read"),
            (naming(17 * MIB), "above the size"),
        ] {
            let _stream =
                stranger(&listener, &[&hello[..], &bytes_of(0), &naming(8), &lie].concat()).await;
            let End { mut rx, tx } = listener.accept().await.unwrap().into();
            assert_error(&tx.closed().await, ErrorKind::Protocol, &[cause]);
            assert_eq!(numbers(&rx.next_batch(9).await.unwrap().unwrap()), [7]);
        }
    });
}

#[test]
fn a_server_of_another_protocol_is_named_as_one() {
    run(Flavor::CurrentThread, async {
        let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let connecting = Connection::connect(format!("tcp://{}", server.local_addr().unwrap()));
        let greeting = async {
            let (mut stream, _) = server.accept().await.unwrap();
            stream.write_all(b"SSH-2.0\r\n").await.map(|()| stream)
        };
        let error = tokio::join!(connecting, greeting).0.unwrap_err();
        assert_error(&error, ErrorKind::Incompatible, &["verbstream listener"]);
    });
}
