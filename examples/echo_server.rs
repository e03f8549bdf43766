//! Sends every message back to its sender, until it is interrupted. `echo_client` talks to it.
//!
//!     cargo run --example echo_server [ADDRESS]
//!
//! The address is `shm://echo`, or one such as `rdma://0.0.0.0:7471`.

use verbstream::{Connection, Listener, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let addr = std::env::args().nth(1).unwrap_or_else(|| "shm://echo".into());
    let listener = Listener::bind(addr).await?;
    println!("listening on {}", listener.local_addr());
    loop {
        let connection = listener.accept().await?;
        tokio::spawn(async {
            if let Err(error) = echo(connection).await {
                eprintln!("lost a client: {error}");
            }
        });
    }
}

async fn echo(connection: Connection) -> Result<()> {
    let (mut rx, tx) = connection.into_split();
    while let Some(batch) = rx.next_batch(64).await? {
        tx.send_batch(&batch).await?;
    }
    tx.shutdown().await
}
