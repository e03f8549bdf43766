//! The soak: `soak shm|tcp|rdma[-feed] [MESSAGES [SEED]]`.
//!
//! This process receives, and a child of it sends; or it publishes, and two children subscribe. It fails if a
//! message differs from the one due, after 30 to 60 s with no progress, or if a process grows by more than 4 MiB
//! after the first tenth.
//!
//! The window has 256 KiB. Messages have up to 128 bytes, but about one in 340 up to 4 KiB and one in 87,000 up to
//! 512 KiB. Both ends pause for 0 to 50 µs, around the 25 µs after which the other sleeps, and now and then for up to
//! 2 ms. At times the sender waits for an answer, so a lost wake-up stalls the run.

mod plan;
mod vitals;

use std::time::{Duration, Instant};
use std::{env, error};

use fastrand::Rng;
use tokio::process::Command;
use verbstream::{Config, RecvQueue, SendQueue};
use verbstream_tests::{End, Transport, expect_end, number, numbered};

use crate::plan::{Plan, pause};
use crate::vitals::Vitals;

type Result<T> = std::result::Result<T, Box<dyn error::Error>>;

const USAGE: &str = "usage: soak shm|tcp|rdma[-feed] [MESSAGES [SEED]]";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut args = env::args().skip(1);
    let name = args.next().ok_or(USAGE)?;
    let (transport, usual) = match name.trim_end_matches("-feed") {
        "shm" => (Transport::Shm, 1_000_000_000),
        "tcp" => (Transport::Tcp, 200_000_000),
        "rdma" => (Transport::Rdma, 10_000_000),
        _ => return Err(USAGE.into()),
    };
    let mut number_or =
        |default| args.next().map_or(Ok(default), |text| text.parse().or(Err(USAGE)));
    let (total, seed) = (number_or(usual)?, number_or(fastrand::u64(..1 << 32))?);
    // A quarter of the usual window, so that the sender has to sleep too.
    let config = Config::new().queue_depth(16);
    let plan = Plan::new(total, seed);
    let is_feed = name.ends_with("-feed");
    if let Some(addr) = args.next() {
        let End { mut rx, tx } = transport.client(config).connect(addr).await?.into();
        return if is_feed {
            receive(&mut rx, None, &plan).await
        } else {
            send(&tx, Some(rx), &plan).await
        };
    }

    println!("{total} messages over {name}://, seed {seed}");
    let listener = config.listen(transport.free_address()).await?;
    let args = [name, total.to_string(), seed.to_string(), listener.local_addr().to_string()];
    let (program, mut children) = (env::current_exe()?, Vec::new());
    for _ in 0..if is_feed { 2 } else { 1 } {
        children.push(Command::new(&program).args(&args).kill_on_drop(true).spawn()?);
    }
    if is_feed {
        let tx = listener.into_send_queue();
        let peers = tx.peers().ok_or("it is no feed")?;
        while peers.count() < children.len() && peers.next_event().await.is_some() {}
        send(&tx, None, &plan).await?;
    } else {
        let End { mut rx, tx } = listener.accept().await?.into();
        receive(&mut rx, Some(&tx), &plan).await?;
    }
    for mut child in children {
        let status = child.wait().await?;
        if !status.success() {
            return Err(format!("a child gave {status}").into());
        }
    }
    Ok(())
}

async fn send(tx: &SendQueue, mut back: Option<RecvQueue>, plan: &Plan) -> Result<()> {
    let (mut vitals, mut rng) = (Vitals::watch("sender", plan.total), Rng::with_seed(!plan.seed));
    let mut answers = 0;
    for burst in plan.bursts() {
        if rng.u8(..32) == 0 {
            pause(&mut rng);
        }
        let messages = burst.numbers.clone().map(|n| plan.message(&burst, n));
        match rng.u8(..4) {
            0 => {
                for message in messages {
                    if message.len() <= tx.max_reserve() && rng.u8(..8) == 0 {
                        let mut permit = tx.reserve(message.len()).await?;
                        permit.copy_from_slice(message);
                        permit.commit()?;
                    } else if message.len() > 1024 && rng.bool() {
                        let mut loan = tx.loan(message.len()).await?;
                        loan.copy_from_slice(message);
                        tx.send_loan(loan).await?;
                    } else {
                        tx.send(message).await?;
                    }
                }
            }
            _ => tx.send_batch(messages).await?,
        }
        // Nothing more is sent until then, so no later message can cover for a lost wake-up.
        if let Some(rx) = back.as_mut().filter(|_| burst.is_answered) {
            let answer = rx.recv().await?.ok_or("the answers ended early")?;
            assert_eq!(number(&answer), burst.numbers.end);
            answers += 1;
            // The receiver is idle now, so this pause meets its going to sleep.
            pause(&mut rng);
        }
        vitals.note(burst.numbers.end);
    }
    tx.shutdown().await?;
    println!("sender: {} waits for room, {answers} for an answer", tx.stats().waits);
    vitals.verdict()
}

async fn receive(rx: &mut RecvQueue, back: Option<&SendQueue>, plan: &Plan) -> Result<()> {
    let (mut vitals, started) = (Vitals::watch("receiver", plan.total), Instant::now());
    let mut rng = Rng::with_seed(plan.seed + 1);
    for burst in plan.bursts() {
        let mut next = burst.numbers.start;
        while next < burst.numbers.end {
            let n = rng.usize(1..=512).min((burst.numbers.end - next) as usize);
            let batch = match rng.u8(..16) {
                0 => rx.next_batch_exact(n).await?,
                1 => rx.next_batch_within(n, Duration::from_micros(20)).await?,
                _ => rx.next_batch(n).await?,
            };
            for message in &batch.ok_or("the end came early")? {
                if *message != *plan.message(&burst, next) {
                    return Err(format!("message {next} is not the one that was sent").into());
                }
                next += 1;
            }
        }
        if rng.u8(..if burst.is_answered { 2 } else { 64 }) == 0 {
            pause(&mut rng);
        }
        if let Some(tx) = back.filter(|_| burst.is_answered) {
            tx.send(&numbered(next)).await?;
        }
        vitals.note(next);
    }
    expect_end(rx).await;
    let (seconds, stats) = (started.elapsed().as_secs_f64(), rx.stats());
    println!(
        "receiver: {} messages and {} bytes checked in {seconds:.1} s; {} spins, {} sleeps",
        stats.messages, stats.bytes, stats.spins, stats.sleeps
    );
    vitals.verdict()
}
