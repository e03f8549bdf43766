//! A key-value server that answers a batch of requests at a time, and some clients for it.
//!
//!     cargo run --example key_value [ADDRESS]
//!
//! The address is `shm://key-value`, or one such as `rdma://192.0.2.1:7471`. A request is
//! `set KEY VALUE` or `get KEY`. One client never reads its answers, and holds up nobody.

use std::collections::HashMap;

use verbstream::{Addr, Connection, Listener, PeerEvent, Peers, RecvQueue, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let addr = std::env::args().nth(1).unwrap_or_else(|| "shm://key-value".into());
    let listener = Listener::bind(addr).await?;
    let (addr, requests) = (listener.local_addr(), listener.into_recv_queue());
    let peers = requests.peers().expect("a listener's queue has peers");
    tokio::spawn(log_faults(peers.clone()));
    tokio::spawn(serve(requests, peers));

    ask(&addr, &["set colour teal", "get colour"]).await?;
    let (dismissed, answered) =
        tokio::join!(never_read(&addr), ask(&addr, &["get colour", "get size", "help"]));
    println!("the client that never read was cut off: {:?}", dismissed.unwrap_err().kind());
    answered
}

async fn serve(mut requests: RecvQueue, peers: Peers) -> Result<()> {
    let mut store = HashMap::new();
    while let Some(batch) = requests.next_batch(256).await? {
        for request in &batch {
            let (Some(peer), Some(client)) = (request.peer(), request.reply_to()) else { continue };
            // Awaiting `send` would let one stalled client stop them all.
            if client.try_send(answer(&mut store, &request)).is_err() {
                peers.disconnect(peer);
            }
        }
    }
    Ok(())
}

fn answer<'a>(store: &'a mut HashMap<Vec<u8>, Vec<u8>>, request: &[u8]) -> &'a [u8] {
    let mut words = request.splitn(3, |&byte| byte == b' ');
    match (words.next(), words.next(), words.next()) {
        (Some(b"get"), Some(key), None) => store.get(key).map_or(b"(none)", Vec::as_slice),
        (Some(b"set"), Some(key), Some(value)) => {
            store.insert(key.into(), value.into());
            b"ok"
        }
        _ => b"say `set KEY VALUE` or `get KEY`",
    }
}

async fn log_faults(peers: Peers) {
    while let Some(event) = peers.next_event().await {
        match event {
            PeerEvent::Failed { peer, error, .. } => eprintln!("lost {peer}: {error}"),
            PeerEvent::Refused { error, .. } => eprintln!("turned a client away: {error}"),
            _ => {}
        }
    }
}

async fn ask(addr: &Addr, requests: &[&str]) -> Result<()> {
    let (mut rx, tx) = Connection::connect(addr).await?.into_split();
    tx.send_batch(requests).await?;
    tx.shutdown().await?;
    for request in requests {
        let Some(answer) = rx.recv().await? else { break };
        println!("{request}: {}", String::from_utf8_lossy(&answer));
    }
    Ok(())
}

async fn never_read(addr: &Addr) -> Result<()> {
    let (_unread, tx) = Connection::connect(addr).await?.into_split();
    tx.send_batch(std::iter::repeat("get colour")).await
}
