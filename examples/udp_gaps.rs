//! Reads a stream of numbered UDP packets, and reports the gaps in it.
//!
//!     cargo run --example udp_gaps [ADDRESS]
//!
//! Each packet starts with its number, as 8 bytes, most significant first. The address may be
//! `udp://0.0.0.0:7148` or a group, and the stream is over after a second's silence. With none, the
//! example sends itself a stream that has gaps.

use std::time::Duration;

use tokio::time::timeout;
use verbstream::{Addr, Config, RecvQueue, Result};

const SILENCE: Duration = Duration::from_secs(1);

#[tokio::main]
async fn main() -> Result<()> {
    let addr = std::env::args().nth(1);
    let mut rx = RecvQueue::bind(addr.as_deref().unwrap_or("udp://127.0.0.1:0")).await?;
    if let Some((local, binding)) = rx.local_addr().zip(rx.udp()) {
        println!("listening on {local}");
        eprintln!("using {binding}");
    }
    match rx.local_addr().filter(|_| addr.is_none()) {
        Some(local) => tokio::try_join!(send_with_gaps(local), report_gaps(&mut rx)).map(drop),
        None => report_gaps(&mut rx).await,
    }
}

async fn report_gaps(rx: &mut RecvQueue) -> Result<()> {
    let mut expected = None;
    let (mut skipped, mut late, mut short) = (0_u64, 0, 0);
    rx.wait_for(1).await?;
    // A receive call can be cancelled, and loses nothing.
    while let Ok(batch) = timeout(SILENCE, rx.next_batch(256)).await {
        let Some(batch) = batch? else { break };
        for packet in &batch {
            let Some(number) = packet.first_chunk().copied().map(u64::from_be_bytes) else {
                short += 1;
                continue;
            };
            match expected {
                Some(expected) if number < expected => {
                    late += 1;
                    continue;
                }
                Some(expected) if number > expected => {
                    println!("gap: {expected} to {}", number - 1);
                    skipped += number - expected;
                }
                _ => {}
            }
            expected = Some(number.saturating_add(1));
        }
    }
    let stats = rx.stats();
    println!("{} packets, {skipped} skipped, {late} late, {short} too short", stats.messages);
    // Gaps that these do not explain arose before this machine.
    println!("dropped here: {}", stats.drops.total());
    Ok(())
}

async fn send_with_gaps(to: Addr) -> Result<()> {
    let tx = Config::new().packets_per_second(10_000).sender(to).await?;
    let numbers = (0..1000_u64).filter(|number| !matches!(number, 100 | 500..510));
    tx.send_batch(numbers.map(u64::to_be_bytes)).await?;
    tx.shutdown().await
}
