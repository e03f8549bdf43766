//! Sends a few lines to `echo_server`, and prints what comes back.
//!
//!     cargo run --example echo_client [ADDRESS]
//!
//! The address is `shm://echo`, or the server's `rdma://HOST:PORT`.

use verbstream::{Connection, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let addr = std::env::args().nth(1).unwrap_or_else(|| "shm://echo".into());
    let (mut rx, tx) = Connection::connect(addr).await?.into_split();

    let send = async {
        for n in 1..=3 {
            tx.send(format!("hello {n}").as_bytes()).await?;
        }
        tx.shutdown().await
    };
    let receive = async {
        while let Some(message) = rx.recv().await? {
            println!("{}", String::from_utf8_lossy(&message));
        }
        Ok(())
    };
    // As with TCP, a client that sent a lot before reading any would block, and its server too.
    tokio::try_join!(send, receive)?;
    Ok(())
}
