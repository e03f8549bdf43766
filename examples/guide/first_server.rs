//! The guide's first server, which answers one client in capitals.

use verbstream::{Listener, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let addr = std::env::args().nth(1).unwrap_or("shm://shout".into());
    let listener = Listener::bind(addr).await?;
    println!("listening on {}", listener.local_addr());

    let (mut rx, tx) = listener.accept().await?.into_split();
    let mut batches = 0;
    while let Some(batch) = rx.next_batch(64).await? {
        tx.send_batch(batch.iter().map(|request| request.to_ascii_uppercase())).await?;
        batches += 1;
    }
    println!("requests: {}, batches: {batches}", rx.stats().messages);
    tx.shutdown().await
}
