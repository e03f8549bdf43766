//! The guide's second server, which answers many clients and stops cleanly on Ctrl-C.

use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};
use verbstream::{Config, Peers};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let addr = std::env::args().nth(1).unwrap_or("shm://shout".into());
    let ctrl_c = signal(SignalKind::interrupt())?;
    let listener = Config::new().abort_on_drop(true).listen(addr).await?;
    println!("listening on {}", listener.local_addr());

    let mut rx = listener.into_recv_queue();
    let peers = rx.peers().expect("a listener's queue has peers");
    tokio::spawn(stop_on(ctrl_c, peers.clone()));
    while let Some(batch) = rx.next_batch(256).await? {
        batch.reply_with(|request, reply| reply.extend(request.to_ascii_uppercase()))?;
    }
    peers.closed().await;
    println!("requests: {}", rx.stats().messages);
    Ok(())
}

async fn stop_on(mut signal: Signal, peers: Peers) {
    signal.recv().await;
    peers.stop_accepting();
    println!("stopping");
    tokio::time::sleep(Duration::from_secs(5)).await;
    for peer in peers.ids() {
        peers.abort(peer);
    }
}
