//! The guide's first client, which sends two requests and prints the replies.

use verbstream::{Connection, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let addr = std::env::args().nth(1).unwrap_or("shm://shout".into());
    let (mut rx, tx) = Connection::connect(addr).await?.into_split();

    tx.send(b"hello").await?;
    tx.send(b"world").await?;
    tx.shutdown().await?;
    while let Some(reply) = rx.recv().await? {
        println!("{}", String::from_utf8_lossy(&reply));
    }
    Ok(())
}
