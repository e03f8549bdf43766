//! A service written as a `Stream` that is forwarded to a `Sink`: it keeps the warnings in a log,
//! and sends them back in capitals.
//!
//!     cargo run --example pipeline [ADDRESS]
//!
//! The address is `shm://pipeline`, or `rdma://HOST:PORT` with the IP address of a local device.

use std::future::ready;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use verbstream::{Config, Connection, Result};

const LOG: [&str; 5] =
    ["info: started", "warn: disk is slow", "info: 3 clients", "warn: link flapped", "info: done"];

#[tokio::main]
async fn main() -> Result<()> {
    let addr = std::env::args().nth(1).unwrap_or_else(|| "shm://pipeline".into());
    let config = Config::new();
    let listener = config.listen(addr).await?;
    let (mut rx, tx) = config.connect(listener.local_addr()).await?.into_split();

    let client = async {
        tx.send_batch(LOG).await?;
        tx.shutdown().await?;
        while let Some(line) = rx.recv().await? {
            println!("{}", String::from_utf8_lossy(&line));
        }
        Ok(())
    };
    tokio::try_join!(shout_warnings(listener.accept().await?), client)?;
    Ok(())
}

/// The end of the stream closes the sink, which the client sees as the end of its own. An error
/// drops the sink, which the client sees as an error.
async fn shout_warnings(connection: Connection) -> Result<()> {
    let (rx, tx) = connection.into_split();
    rx.into_stream()
        .try_filter(|line| ready(line.starts_with(b"warn")))
        .map_ok(|line| Bytes::from(line.to_ascii_uppercase()))
        .forward(tx.into_sink())
        .await
}
