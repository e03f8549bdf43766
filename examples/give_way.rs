//! An upload that gives way to requests. Before each chunk it asks a `Watcher` whether any are
//! waiting, which takes none of them and never sleeps.
//!
//!     cargo run --example give_way [ADDRESS]
//!
//! The address is `shm://give-way`, or `rdma://HOST:PORT` with the IP address of a local device.

use std::time::Duration;

use tokio::time::sleep;
use verbstream::{Config, Connection, RecvQueue, Result, SendQueue, Watcher};

const CHUNK: [u8; 4096] = [0; 4096];
const CHUNKS: usize = 2_000;
/// The peer sends a burst of requests each time that it has this many more chunks.
const CHUNKS_PER_BURST: usize = 300;
/// Stands for the work of answering one request.
const WORK: Duration = Duration::from_millis(5);

#[tokio::main]
async fn main() -> Result<()> {
    let addr = std::env::args().nth(1).unwrap_or_else(|| "shm://give-way".into());
    let config = Config::new();
    let listener = config.listen(addr).await?;
    let (rx, tx) = config.connect(listener.local_addr()).await?.into_split();
    let peer = download(listener.accept().await?);

    let watcher = rx.watcher();
    let (pauses, handled, ()) = tokio::try_join!(upload(tx, watcher), handle(rx), peer)?;
    println!("sent {CHUNKS} chunks, and gave way {pauses} times to {handled} requests");
    Ok(())
}

async fn upload(tx: SendQueue, requests: Watcher) -> Result<usize> {
    let mut pauses = 0;
    for _ in 0..CHUNKS {
        while requests.waiting()? > 0 {
            pauses += 1;
            sleep(WORK).await;
        }
        tx.send(&CHUNK).await?;
    }
    tx.shutdown().await?;
    Ok(pauses)
}

async fn handle(mut rx: RecvQueue) -> Result<u64> {
    while let Some(request) = rx.recv().await? {
        sleep(WORK).await;
        println!("handled: {}", String::from_utf8_lossy(&request));
    }
    Ok(rx.stats().messages)
}

/// The other end, which takes the upload and interrupts it now and then.
async fn download(connection: Connection) -> Result<()> {
    let (mut rx, tx) = connection.into_split();
    let mut chunks = 0;
    while rx.next_batch(1).await?.is_some() {
        chunks += 1;
        if chunks % CHUNKS_PER_BURST == 0 {
            tx.send_batch((1..=4).map(|n| format!("request {n} after chunk {chunks}"))).await?;
        }
    }
    tx.shutdown().await
}
