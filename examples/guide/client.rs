//! The guide's second client, which reads replies while it sends.

use verbstream::{Connection, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let addr = std::env::args().nth(1).unwrap_or("shm://shout".into());
    let connection = Connection::connect(addr).await?;
    println!("connected over {}", connection.transport());
    let (mut rx, tx) = connection.into_split();

    let send = async {
        tx.send_batch((0..1_000_000).map(|n| format!("request {n}"))).await?;
        tx.shutdown().await
    };
    let receive = async {
        let mut replies = 0;
        while let Some(batch) = rx.next_batch(64).await? {
            replies += batch.len();
        }
        Ok(replies)
    };
    let ((), replies) = tokio::try_join!(send, receive)?;
    println!("{replies} replies");
    Ok(())
}
