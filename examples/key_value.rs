//! A key-value server that answers a batch of requests at a time. To start a server of your own,
//! copy `key_value/server.rs`.
//!
//!     cargo run --example key_value [ADDRESS]            # with a few clients, and then it stops
//!     cargo run --example key_value -- --serve ADDRESS   # until Ctrl-C
//!
//! The address is `shm://key-value`, or one such as `rdma://192.0.2.1:7471`. One of the few
//! clients never reads its answers, and holds up nobody.

#[path = "key_value/server.rs"]
mod server;

use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use verbstream::{Addr, Connection};

/// How long clients have to finish after Ctrl-C.
const GRACE: Duration = Duration::from_secs(5);

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

#[tokio::main]
async fn main() -> Result {
    match Vec::from_iter(std::env::args().skip(1)).as_slice() {
        [] => demonstrate("shm://key-value").await,
        [flag, addr] if flag == "--serve" => serve_until_interrupted(addr).await,
        [addr] if !addr.starts_with('-') => demonstrate(addr).await,
        _ => Err("usage: key_value [ADDRESS], or key_value --serve ADDRESS".into()),
    }
}

async fn serve_until_interrupted(addr: &str) -> Result {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let requests = server::config().listen(addr).await?.into_recv_queue();
    println!("listening on {}", requests.local_addr().expect("it listens"));
    let stop = async {
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
        println!("stopping");
    };
    Ok(server::serve(requests, stop, GRACE).await?)
}

async fn demonstrate(addr: &str) -> Result {
    let listener = server::config().listen(addr).await?;
    let (addr, (stop, stopped)) = (listener.local_addr(), oneshot::channel::<()>());
    let requests = listener.into_recv_queue();
    let server = tokio::spawn(server::serve(requests, async { _ = stopped.await }, Duration::ZERO));

    ask(&addr, &["set colour teal", "get colour"]).await?;
    let (mut unread, tx) = Connection::connect(&addr).await?.into_split();
    tokio::spawn(async move { tx.send_batch(std::iter::repeat("get colour")).await });
    ask(&addr, &["get colour", "get size", "help"]).await?;
    drop(stop);
    server.await??;

    // If it reads after all, it finds some answers and then an error, not the end.
    let error = loop {
        match unread.next_batch(1024).await {
            Ok(Some(_)) => {}
            Ok(None) => return Err("the answers were cut short, and look whole".into()),
            Err(error) => break error,
        }
    };
    println!("the client that never read was cut off: {:?}", error.kind());
    Ok(())
}

async fn ask(addr: &Addr, requests: &[&str]) -> Result {
    let (mut rx, tx) = Connection::connect(addr).await?.into_split();
    tx.send_batch(requests).await?;
    tx.shutdown().await?;
    for request in requests {
        let answer = rx.recv().await?.ok_or("the server ended before its last answer")?;
        println!("{request}: {}", String::from_utf8_lossy(&answer));
    }
    Ok(())
}
