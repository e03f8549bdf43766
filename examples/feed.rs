//! A feed of ticks, with a subscriber that is late, one that is slow, and one that reconnects.
//!
//!     cargo run --example feed [ADDRESS]

use std::time::Duration;

use tokio::time::sleep;
use verbstream::{Addr, Config, Connection, Lag, RecvQueue, Result};

const TICKS: u64 = 20_000;

#[tokio::main]
async fn main() -> Result<()> {
    let addr = std::env::args().nth(1).unwrap_or("auto://127.0.0.1:0".into());
    // An old tick is worth nothing, so nobody waits for a slow subscriber.
    let listener = Config::new().on_lag(Lag::Skip).queue_depth(8).listen(addr).await?;
    let (addr, tx) = (listener.local_addr(), listener.into_send_queue());
    let (slow, mut restless, mut late) = (subscribe(&addr).await?, subscribe(&addr).await?, None);
    let (address, (is_back, came_back)) = (addr.clone(), tokio::sync::oneshot::channel());
    let restless = tokio::spawn(async move {
        let before = restless.recv().await?.and_then(|tick| tick.sequence()).unwrap_or(0);
        drop(restless);
        let rx = subscribe(&address).await?;
        let _ = is_back.send(());
        follow(rx, format!("the one that left after tick {before}")).await
    });

    for first in (0..TICKS).step_by(100) {
        tx.send_batch((first..first + 100).map(|tick| format!("price {tick:<94}"))).await?;
        if first == TICKS / 2 {
            late = Some(tokio::spawn(follow(subscribe(&addr).await?, "the late one".into())));
        }
        sleep(Duration::from_millis(1)).await;
    }
    let _ = came_back.await;
    // The slow one has read nothing so far.

    let slow = tokio::spawn(follow(slow, "the slow one".into()));
    tx.shutdown().await?;
    for subscriber in [restless, slow].into_iter().chain(late) {
        subscriber.await.expect("it does not panic")?;
    }
    Ok(())
}

async fn subscribe(addr: &Addr) -> Result<RecvQueue> {
    Ok(Connection::connect(addr).await?.into_split().0)
}

/// Sequence numbers show where a subscriber began, and `lagged` what it has skipped since.
async fn follow(mut rx: RecvQueue, name: String) -> Result<()> {
    let (mut first, mut last) = (None, None);
    while let Some(batch) = rx.next_batch(256).await? {
        for tick in &batch {
            (first, last) = (first.or(tick.sequence()), tick.sequence());
        }
    }
    let ([first, last], stats) = ([first, last].map(|it| it.unwrap_or(0)), rx.stats());
    println!(
        "{name} read {} ticks from {first} to {last}, and skipped {}",
        stats.messages, stats.drops.lagged
    );
    Ok(())
}
