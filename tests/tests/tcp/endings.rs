//! An ending over TCP waits while bytes move, and no peer is told of a success that was none.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use verbstream::{Addr, Connection, ErrorKind, Listener};
use verbstream_proto::{HELLO_LEN, Hello};
use verbstream_tests::*;

/// A proxy for one client. It takes all that comes at once, and passes on 8 KiB each 20 ms.
async fn slow_proxy(to: Addr) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let addr = format!("tcp://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        let (mut from_client, mut to_client) = listener.accept().await?.0.into_split();
        let server = TcpStream::connect(("127.0.0.1", to.port().unwrap())).await?;
        let ((mut from_server, mut to_server), (mut held, mut holder)) =
            (server.into_split(), tokio::io::duplex(16 * MIB));
        tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_client).await });
        tokio::spawn(async move { tokio::io::copy(&mut from_client, &mut holder).await });
        let mut bytes = [0; 8 * KIB];
        while let len @ 1.. = held.read(&mut bytes).await? {
            to_server.write_all(&bytes[..len]).await?;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        std::io::Result::Ok(())
    });
    addr
}

#[test]
fn a_shutdown_waits_for_bytes_that_still_move_behind_a_proxy() {
    run(Flavor::CurrentThread, async {
        let ends = [(1, 900 * KIB), (60, 15 * KIB)].map(async |(count, len)| {
            let listener = Transport::Tcp.listen().await;
            let config = usual().close_timeout(Duration::from_secs(1));
            let client =
                End::from(config.connect(slow_proxy(listener.local_addr()).await).await.unwrap());
            client.tx.send_batch((0..count).map(|n| patterned(n, len))).await.unwrap();
            client.tx.shutdown().await.unwrap();
            expect_numbers(&mut End::from(listener.accept().await.unwrap()).rx, 0..count).await;
        });
        futures::future::join_all(ends).await;
    });
}

#[test]
fn a_cancelled_connect_does_not_look_finished() {
    run(Flavor::CurrentThread, async {
        let (listener, config) =
            (Listener::bind("auto://127.0.0.1:0").await.unwrap(), usual().abort_on_drop(false));
        let mut abandoned = 0;
        'cancelling: for polls in 1.. {
            let mut connecting = Box::pin(config.connect(listener.local_addr()));
            for _ in 0..polls {
                if let Some(connection) = poll_once(&mut connecting).await {
                    connection.unwrap().split().1.send(b"last").await.unwrap();
                    break 'cancelling;
                }
                tokio::task::yield_now().await;
            }
        }
        while let Err(error) =
            End::from(listener.accept().await.unwrap()).rx.recv().await.map(Option::unwrap)
        {
            assert_eq!(error.kind(), ErrorKind::PeerLost);
            abandoned += 1;
        }
        assert!(abandoned > 0);
    });
}

#[test]
fn peers_of_two_versions_refuse_each_other_and_say_so() {
    run(Flavor::CurrentThread, async {
        let mut old = Hello::new(64, MIB).encode();
        old[4..8].copy_from_slice(&[1, 0, 1, 0]);
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let addr = format!("tcp://{}", listener.local_addr().unwrap());
        let answer = async {
            let (mut stream, _) = listener.accept().await.unwrap();
            stream.write_all(&old).await.map(|()| stream)
        };
        let (connected, _stream) = tokio::join!(Connection::connect(addr), answer);
        assert_error(
            &connected.unwrap_err(),
            ErrorKind::Incompatible,
            &["versions differ", "speaks 1", "end 2"],
        );

        let listener = Transport::Tcp.listen().await;
        let mut stream =
            TcpStream::connect(("127.0.0.1", listener.local_addr().port().unwrap())).await.unwrap();
        let mut refusal = [0; HELLO_LEN];
        stream.write_all(&old).await.unwrap();
        stream.read_exact(&mut refusal).await.unwrap();
        assert_eq!(refusal[4..9], [2, 0, 2, 0, 1]);
    });
}
