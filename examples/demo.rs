//! A sender and a receiver in two processes. Shows the batches, the backlog and the rate.
//!
//!     cargo run --release --example demo [ADDRESS]
//!
//! The address is `shm://demo`, or `rdma://HOST:PORT` with the IP address of a local RDMA device.

use std::env;
use std::error::Error;
use std::time::{Duration, Instant};

use tokio::process::Command;
use verbstream::{Connection, Listener, RecvQueue};

const MESSAGE_LEN: usize = 64;
const BATCH: usize = 64;
const RUN_TIME: Duration = Duration::from_secs(2);
const ROW_TIME: Duration = Duration::from_millis(250);

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::process::ExitCode {
    let args: Vec<String> = env::args().skip(1).collect();
    let outcome = match args.as_slice() {
        [] => start("shm://demo").await,
        [addr] => start(addr).await,
        [role, addr] if role == "--sender" => send(addr).await,
        _ => Err("usage: demo [ADDRESS]".into()),
    };
    outcome.inspect_err(|error| eprintln!("demo: {error}")).map_or(1, |()| 0).into()
}

/// Listens, starts this program again as the sender, and receives.
async fn start(addr: &str) -> Result {
    let listener = Listener::bind(addr).await?;
    let addr = listener.local_addr().to_string();
    let mut sender =
        Command::new(env::current_exe()?).args(["--sender", &addr]).kill_on_drop(true).spawn()?;
    let (rx, _tx) = tokio::select! {
        connection = listener.accept() => connection?.into_split(),
        _ = sender.wait() => return Err("the sender could not connect".into()),
    };
    println!("{MESSAGE_LEN}-byte messages from another process over {addr}, next_batch({BATCH})\n");
    receive(rx).await?;
    sender.wait().await?;
    Ok(())
}

async fn send(addr: &str) -> Result {
    const CHUNK: u64 = 4096;
    let (_rx, tx) = Connection::connect(addr).await?.into_split();
    let (start, mut sent) = (Instant::now(), 0);
    while start.elapsed() < RUN_TIME {
        tx.send_batch((sent..sent + CHUNK).map(numbered)).await?;
        sent += CHUNK;
    }
    Ok(tx.shutdown().await?)
}

async fn receive(mut rx: RecvQueue) -> Result {
    println!(
        "{:>12} {:>12} {:>14} {:>14}",
        "batches", "mean batch", "peak backlog", "M messages/s"
    );
    let (start, mut received) = (Instant::now(), 0);
    let mut row = Row::new();
    while let Some(batch) = rx.next_batch(BATCH).await? {
        for message in &batch {
            if *message != numbered(received) {
                return Err(format!("message {received} is not the one that was sent").into());
            }
            received += 1;
        }
        row.add(batch.len(), batch.backlog());
    }
    let rate = received as f64 / start.elapsed().as_secs_f64() / 1e6;
    println!("\n{received} messages, all checked and in order, at {rate:.2} M messages/s");
    Ok(())
}

fn numbered(n: u64) -> [u8; MESSAGE_LEN] {
    let mut message = [0; MESSAGE_LEN];
    message[..8].copy_from_slice(&n.to_le_bytes());
    message
}

/// The totals of the table's next row.
struct Row {
    start: Instant,
    batches: usize,
    messages: usize,
    peak_backlog: usize,
}

impl Row {
    fn new() -> Self {
        Self { start: Instant::now(), batches: 0, messages: 0, peak_backlog: 0 }
    }

    fn add(&mut self, len: usize, backlog: usize) {
        self.batches += 1;
        self.messages += len;
        self.peak_backlog = self.peak_backlog.max(backlog);
        // Reading the clock for every batch would show in the rate.
        if self.batches.is_multiple_of(64) && self.start.elapsed() >= ROW_TIME {
            let mean = self.messages as f64 / self.batches as f64;
            let rate = self.messages as f64 / self.start.elapsed().as_secs_f64() / 1e6;
            println!("{:>12} {mean:>12.1} {:>14} {rate:>14.2}", self.batches, self.peak_backlog);
            *self = Self::new();
        }
    }
}
