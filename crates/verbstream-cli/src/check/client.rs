//! The end that connects, and leads each check.

use std::time::{Duration, Instant};

use anyhow::{Error, Result, ensure};
use futures::future::try_join_all;
use verbstream::remote::Descriptor;
use verbstream::{Addr, Config, Connection, ErrorKind, RecvQueue, SendQueue};

use super::host::{Counters, Host, unlocked};
use super::report::{Outcome, Report, Verdict};
use super::steps::{REGION_LEN, Refusal, Step, fill, in_time, next, parse, verify};
use crate::report::scaled;

const LARGE_LEN: usize = 4 << 20;
const MEASURE_FOR: Duration = Duration::from_secs(1);
const PEERS: u64 = 4;
const MESSAGES_PER_PEER: u64 = 50;

/// Also gives the error of a connection that could not be made at all.
pub(super) async fn run(
    config: &Config,
    addr: &Addr,
    counters: &Counters,
) -> (Report, Option<Error>) {
    let mut report = Report::new(addr);
    let mut client = Client { config, addr, device: None, transport: None, last: None };
    let mut refusal = None;
    for step in Step::ALL {
        let outcome = in_time(step, client.try_step(step)).await;
        report.checks.push(match &outcome {
            Ok((detail, figure)) => {
                Outcome { step, verdict: Verdict::Pass, detail: detail.clone(), figure: *figure }
            }
            Err(error) => {
                let verdict =
                    if is_unsupported(error) { Verdict::Unsupported } else { Verdict::Fail };
                Outcome { step, verdict, detail: error.to_string(), figure: None }
            }
        });
        if let (Step::Connect, Err(error)) = (step, outcome) {
            refusal = error.is::<verbstream::Error>().then_some(error);
            break;
        }
    }
    report.transport = client.transport;
    report.connecting = Some(Host::describe(client.device.as_deref(), counters));
    if let Some(connection) = client.last {
        // Without the other end's part, the report is still of use.
        report.listening = in_time(Step::FanIn, exchange_reports(connection, &report)).await.ok();
    }
    (report, refusal)
}

fn is_unsupported(error: &Error) -> bool {
    error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.is_unsupported)
        || error
            .downcast_ref::<verbstream::Error>()
            .is_some_and(|error| error.kind() == ErrorKind::Unsupported)
}

async fn exchange_reports(connection: Connection, report: &Report) -> Result<Host> {
    let (mut rx, tx) = connection.into_split();
    // An empty message says that the report follows.
    tx.send_batch([&[], &serde_json::to_vec(report)?[..]]).await?;
    parse(&next(&mut rx).await?)
}

/// What to show, and the figure behind it if it is a measurement.
type Passed = (String, Option<f64>);

struct Client<'a> {
    config: &'a Config,
    addr: &'a Addr,
    device: Option<String>,
    transport: Option<String>,
    /// A peer of the listener's fan-in queue.
    last: Option<Connection>,
}

impl Client<'_> {
    async fn try_step(&mut self, step: Step) -> Result<Passed> {
        let mut connection = self.config.connect(self.addr).await?;
        self.device = connection.device().map(str::to_owned).or(self.device.take());
        let transport = self.transport.insert(connection.transport().to_string());
        let (rx, tx) = connection.split();
        tx.send(&serde_json::to_vec(&step)?).await?;
        let descriptor = parse::<Result<Vec<u8>, Refusal>>(&next(rx).await?)??;
        let passed = match step {
            Step::Connect | Step::FanIn => {
                (format!("over {transport}, with a window of {} slots", rx.capacity()), None)
            }
            Step::Sizes => sizes(tx, rx).await?,
            Step::LargeMessage => large_message(tx, rx).await?,
            Step::ReadAndWrite => read_and_write(tx, Descriptor::from_bytes(&descriptor)?).await?,
            Step::Atomics => atomics(tx, Descriptor::from_bytes(&descriptor)?).await?,
            Step::Rate => stream(tx, rx, 64, 64)
                .await
                .map(|rate| (format!("{}, of 64 bytes", scaled(rate, "messages/s")), Some(rate)))?,
            Step::Bandwidth => {
                let rate = stream(tx, rx, 16 << 10, 4).await? * f64::from(16 << 10);
                (format!("{}, in messages of 16 KiB", scaled(rate, "B/s")), Some(rate))
            }
            Step::Latency => latency(tx, rx).await?,
        };
        tx.shutdown().await?;
        ensure!(
            rx.recv().await?.is_none(),
            "a message came after the last; report this, with the output of --json"
        );
        drop(connection);
        if step == Step::FanIn { self.fan_in().await } else { Ok(passed) }
    }

    async fn fan_in(&mut self) -> Result<Passed> {
        unlocked().await;
        // On one host, these share the limit on locked memory with the queue.
        let config = self.config.clone().queue_depth(2).send_window(64 << 10);
        let peer = async |peer| {
            let mut connection = config.connect(self.addr).await?;
            let (rx, tx) = connection.split();
            for n in 0..MESSAGES_PER_PEER {
                echo(tx, rx, peer << 32 | n, 8 + n as usize * 100).await?;
            }
            anyhow::Ok(connection)
        };
        let mut connections = try_join_all((0..PEERS).map(peer)).await?;
        let packet = connections[0].split().1.max_reserve() >> 10;
        self.last = connections.pop();
        for mut connection in connections {
            connection.split().1.shutdown().await?;
        }
        Ok((format!("{PEERS} peers in one queue, with packets of {packet} KiB"), None))
    }
}

async fn echo(tx: &SendQueue, rx: &mut RecvQueue, seed: u64, len: usize) -> Result<()> {
    let mut message = vec![0; len];
    fill(&mut message, seed);
    tx.send(&message).await?;
    verify(&next(rx).await?, seed, len)
}

/// A packet has 16 bytes of headers, and is padded to a multiple of 64.
async fn sizes(tx: &SendQueue, rx: &mut RecvQueue) -> Result<Passed> {
    let around = |mtu: usize| [mtu - 81, mtu - 17, mtu - 16, mtu - 15, mtu - 1, mtu, mtu + 1];
    let lens = [0, 1]
        .into_iter()
        .chain([256, 512, 1024, 2048, 4096, 8192, 16_384].into_iter().flat_map(around));
    let mut count = 0;
    for len in lens {
        echo(tx, rx, count, len).await?;
        count += 1;
    }
    Ok((format!("{count} lengths from 0 to 16,385 bytes, each way"), None))
}

/// A loan waits for its pool, whereas a first `send` would be copied while that is being locked.
async fn large_message(tx: &SendQueue, rx: &mut RecvQueue) -> Result<Passed> {
    let mut loan = tx.loan(LARGE_LEN).await?;
    fill(&mut loan, 1);
    tx.send_loan(loan).await?;
    verify(&next(rx).await?, 1, LARGE_LEN)?;
    let route = if tx.stats().copied_loans == 0 { "through a pool" } else { "in pieces, copied" };
    Ok((format!("4 MiB each way; ours went {route}"), None))
}

async fn read_and_write(tx: &SendQueue, region: Descriptor) -> Result<Passed> {
    let memory = tx.remote_memory()?;
    let buffer = memory.pool(1, REGION_LEN).await?.acquire().await;
    let mut buffer = memory.read(region, 0, buffer).await?;
    verify(&buffer, 0, REGION_LEN)?;
    fill(&mut buffer, 1);
    let mut buffer = memory.write(region, 0, buffer).await?;
    buffer.fill(0);
    verify(&memory.read(region, 0, buffer).await?, 1, REGION_LEN)?;
    Ok(("256 KiB each way".into(), None))
}

async fn atomics(tx: &SendQueue, region: Descriptor) -> Result<Passed> {
    let memory = tx.remote_memory()?;
    let first = memory.fetch_add(region, 0, 5).await?;
    let added = memory.compare_and_swap(region, 0, first.wrapping_add(5), 9).await?;
    let swapped = memory.fetch_add(region, 0, 0).await?;
    ensure!(
        (added, swapped) == (first.wrapping_add(5), 9),
        "an atomic gave a wrong value; report this, with the output of --json"
    );
    Ok(("fetch-add and compare-and-swap".into(), None))
}

/// Sends numbered messages and then an empty one, to which the peer answers how many were right.
/// Gives their rate.
async fn stream(tx: &SendQueue, rx: &mut RecvQueue, len: usize, batch: usize) -> Result<f64> {
    let (mut messages, mut sent, start) = (vec![0; len * batch], 0, Instant::now());
    while start.elapsed() < MEASURE_FOR {
        for message in messages.chunks_exact_mut(len) {
            fill(message, sent);
            sent += 1;
        }
        tx.send_batch(messages.chunks_exact(len)).await?;
    }
    tx.send(&[]).await?;
    let right = parse::<Result<u64, Refusal>>(&next(rx).await?)??;
    ensure!(
        right == sent,
        "{right} of {sent} messages arrived; report this, with the output of --json"
    );
    Ok(sent as f64 / start.elapsed().as_secs_f64())
}

async fn latency(tx: &SendQueue, rx: &mut RecvQueue) -> Result<Passed> {
    let (mut times, start) = (Vec::new(), Instant::now());
    while times.is_empty() || (start.elapsed() < MEASURE_FOR && times.len() < 1 << 20) {
        let sent = Instant::now();
        echo(tx, rx, times.len() as u64, 64).await?;
        times.push(sent.elapsed());
    }
    times.sort_unstable();
    let [median, p99] = [50, 99].map(|percent| times[times.len() * percent / 100].as_secs_f64());
    Ok((format!("{} a round trip; p99 {}", scaled(median, "s"), scaled(p99, "s")), Some(median)))
}
