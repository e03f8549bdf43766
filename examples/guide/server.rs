//! The guide's second server, which answers many clients and stops cleanly on Ctrl-C.

use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use verbstream::Listener;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let addr = std::env::args().nth(1).unwrap_or("shm://shout".into());
    let mut ctrl_c = signal(SignalKind::interrupt())?;
    let listener = Listener::bind(addr).await?;
    println!("listening on {}", listener.local_addr());

    let mut rx = listener.into_recv_queue();
    let peers = rx.peers().expect("a listener's queue has peers");
    let stop = tokio::spawn(async move {
        ctrl_c.recv().await;
        println!("stopping");
        peers.shutdown(Duration::from_secs(5)).await;
    });
    while let Some(batch) = rx.next_batch(256).await? {
        batch.reply_with(|request, reply| reply.extend(request.to_ascii_uppercase()))?;
    }
    stop.await?;
    println!("requests: {}", rx.stats().messages);
    Ok(())
}
