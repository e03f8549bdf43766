//! A path with a long round trip.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use verbstream::Config;
use verbstream_tests::*;

async fn delay(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, by: Duration) {
    let mut bytes = Vec::with_capacity(MIB);
    while let Ok(1..) = from.read_buf(&mut bytes).await {
        tokio::time::sleep(by).await;
        let Ok(()) = to.write_all(&bytes).await else { return };
        bytes.clear();
    }
}

/// The KiB that a sender can get to a receiver which has stopped reading, after a long transfer.
async fn window_after_a_transfer(config: Config) -> usize {
    let (listener, proxy) = (
        config.listen("tcp://127.0.0.1:0").await.unwrap(),
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
    );
    let (addr, port) =
        (format!("tcp://{}", proxy.local_addr().unwrap()), listener.local_addr().port().unwrap());
    tokio::spawn(async move {
        let near = proxy.accept().await.unwrap().0.into_split();
        let far = TcpStream::connect(("127.0.0.1", port)).await.unwrap().into_split();
        tokio::join!(
            delay(near.0, far.1, Duration::from_millis(1)),
            delay(far.0, near.1, Duration::from_millis(40))
        );
    });
    let client = End::from(usual().connect(addr).await.unwrap());
    let mut server = End::from(listener.accept().await.unwrap());
    tokio::spawn(async move { client.tx.send_batch(std::iter::repeat([0; KIB])).await });
    let mut left = 16 * KIB;
    while left > 0 {
        left -= server.rx.next_batch(left).await.unwrap().unwrap().len();
    }
    let mut waiting = [0, 1];
    while waiting[0] != waiting[1] {
        tokio::time::sleep(Duration::from_millis(300)).await;
        waiting = [waiting[1], server.rx.waiting().unwrap()];
    }
    waiting[1]
}

#[test]
fn the_window_grows_to_the_path_unless_it_was_set() {
    run(Flavor::CurrentThread, async {
        let grown = window_after_a_transfer(usual()).await;
        assert!((2 * KIB..=8 * KIB).contains(&grown), "{grown} KiB");
        assert!(window_after_a_transfer(usual().queue_depth(64)).await <= KIB);
    });
}

#[test]
fn large_messages_fill_as_long_a_path_as_small_ones_and_no_more() {
    run(Flavor::CurrentThread, async {
        let ((tx, _rx), message) = (Transport::Tcp.one_way().await, vec![0; MIB]);
        for _ in 0..8 {
            tx.send(&message).await.unwrap();
        }
        tx.flush().await.unwrap();
        let more = async {
            loop {
                tx.send(&message).await.unwrap();
            }
        };
        tokio::time::timeout(Duration::from_millis(300), more).await.unwrap_err();
        assert!(tx.stats().messages <= 9, "{:?}", tx.stats());
    });
}
