//! `verbstream bench`.

use std::fmt;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};
use verbstream::{Addr, Config, Connection};
use verbstream_workloads::queues::{Receiver, Sender};
use verbstream_workloads::{Job, Latency, Outcome, Role, Workload};

use crate::exit::Usage;
use crate::interrupt::Interrupt;
use crate::link::{Route, accept, is_connection};
use crate::report::{Format, scaled};

const MAX_SIZE: usize = 16 << 20;
/// The messages of one batch are in memory together.
const MAX_BATCH_BYTES: usize = 256 << 20;
/// Each round trip's time is kept.
const MAX_ROUND_TRIPS: u64 = 50_000_000;
/// With the default count, a run moves about this much.
const DEFAULT_BYTES: usize = 2 << 30;

/// Measure the throughput or latency of a connection
///
/// The receiver reads and checks every byte. By default both ends run here, each on a thread. Between
/// two machines, give one --listen and the other --connect; the connecting end chooses the workload.
#[derive(Args, Debug)]
pub(crate) struct Bench {
    /// What to measure
    measure: Measure,
    /// A shm://, rdma://, tcp:// or auto:// address
    addr: Addr,
    /// Run only the listening end
    #[arg(long, conflicts_with = "connect")]
    listen: bool,
    /// Run only the connecting end
    #[arg(long)]
    connect: bool,
    /// Bytes in a message: a multiple of 64
    #[arg(long, default_value_t = 64, value_parser = crate::units::size::<usize>)]
    size: usize,
    /// Messages in each send and receive call, for the rate
    #[arg(long, default_value_t = 64, value_parser = crate::units::count::<usize>)]
    batch: usize,
    /// Messages to time; a tenth as many warm up first [default: by size and transport]
    #[arg(short, long, value_parser = crate::units::count::<u64>)]
    count: Option<u64>,
    /// How this end waits for messages: sleep, adaptive (the default) or busy. Or a time, such as 30s, for which to
    /// try to connect while nobody listens. Give it twice for both
    #[arg(long, value_name = "MODE|TIME", value_parser = parse_wait)]
    wait: Vec<Wait>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    route: Route,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
enum Measure {
    /// One-way throughput
    Rate,
    /// Half of the round-trip time
    Latency,
}

#[derive(Clone, Copy, Debug)]
enum Wait {
    ForMessages(verbstream::Wait),
    ForListener(std::time::Duration),
}

fn parse_wait(text: &str) -> Result<Wait, String> {
    Ok(Wait::ForMessages(match text {
        "sleep" => verbstream::Wait::Sleep,
        "adaptive" => verbstream::Wait::Adaptive,
        "busy" => verbstream::Wait::Busy,
        _ => {
            return crate::units::duration(text)
                .map(Wait::ForListener)
                .map_err(|why| format!("{why}, or sleep, adaptive or busy"));
        }
    }))
}

/// The first message, as JSON. The last is the listening end's `seconds`, and then the report.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
struct Plan {
    measure: Measure,
    size: usize,
    batch: usize,
    count: u64,
}

#[derive(Debug, Deserialize, Serialize)]
struct BenchReport {
    #[serde(flatten)]
    plan: Plan,
    seconds: f64,
    messages_per_second: f64,
    bytes_per_second: f64,
    /// One way.
    latency_ns: Option<Latency>,
}

impl Bench {
    pub(crate) async fn run(self) -> Result<()> {
        Interrupt::exit_at_once()?;
        let addr = &self.addr;
        ensure!(
            is_connection(addr),
            Usage(format!(
                "{addr} has no connections to measure; use shm://, rdma://, tcp:// or auto://"
            ))
        );
        let plan = self.plan();
        plan.job()?;
        let config = self.wait.iter().fold(self.route.config()?, |config, &wait| match wait {
            Wait::ForMessages(mode) => config.wait(mode),
            Wait::ForListener(limit) => config.retry_connect(limit),
        });
        let report = match (self.listen, self.connect) {
            (true, _) => alone(|| async { serve(accept(&config, addr).await?).await }),
            (_, true) => alone(|| async { drive(config.connect(addr).await?, plan).await }),
            _ => both(&config, addr, plan),
        };
        self.format.print(&report?)
    }

    fn plan(&self) -> Plan {
        let Self { measure, size, .. } = *self;
        let (most, batch) = match measure {
            Measure::Rate => (DEFAULT_BYTES / 64, self.batch),
            Measure::Latency => (200_000, 1),
        };
        // Soft-RoCE is a few hundred times slower than memory.
        let divisor = if self.addr.scheme() == "rdma" { 32 } else { 1 };
        let usual = (DEFAULT_BYTES / size.max(1)).min(most) / divisor;
        Plan { measure, size, batch, count: self.count.unwrap_or(usual.max(1) as u64) }
    }
}

impl Plan {
    fn job(self) -> Result<Job> {
        let Self { measure, size, batch, count } = self;
        let most = if measure == Measure::Latency { MAX_ROUND_TRIPS } else { 1 << 48 };
        let is_size = (1..=MAX_SIZE).contains(&size) && size.is_multiple_of(64);
        ensure!(
            is_size,
            Usage(format!("--size is {size}; give a multiple of 64, up to {MAX_SIZE}"))
        );
        ensure!(batch > 0, Usage("--batch is 0; give at least 1".into()));
        ensure!(
            (1..=most).contains(&count),
            Usage(format!("--count is {count}; give from 1 to {most}"))
        );
        Ok(Job {
            workload: if measure == Measure::Rate { Workload::Rate } else { Workload::PingPong },
            count,
            size,
            send_batch: batch.min(MAX_BATCH_BYTES / size),
            receive_batch: batch,
            writers: 1,
            interval_us: 0,
            timeout: 0,
        })
    }
}

/// Runs one end as a service would: with its driver, on a thread and a runtime of their own.
fn alone<F: Future<Output = Result<BenchReport>>>(
    end: impl FnOnce() -> F + Send,
) -> Result<BenchReport> {
    let run =
        || tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(end());
    thread::scope(|scope| scope.spawn(run).join().map_err(|_| anyhow!("the benchmark panicked"))?)
}

fn both(config: &Config, addr: &Addr, plan: Plan) -> Result<BenchReport> {
    let (tell, told) = std::sync::mpsc::channel();
    let (server_config, addr) = (config.clone(), addr.clone());
    // Not waited for, since it would wait for ever for a client that fails to connect.
    thread::spawn(move || {
        alone(|| async {
            let listener = server_config.listen(addr).await;
            let _ = tell.send(
                listener.as_ref().map(|listener| listener.local_addr()).map_err(Clone::clone),
            );
            serve(listener?.accept().await?).await
        })
    });
    let addr = told.recv().context("the listening end could not start")??;
    alone(|| async { drive(config.connect(addr).await?, plan).await })
}

struct End(Sender, Receiver);

impl End {
    fn new(connection: Connection) -> Self {
        let (rx, tx) = connection.into_split();
        Self(Sender::new(tx), Receiver(rx))
    }

    async fn say(&self, value: &impl Serialize) -> Result<()> {
        Ok(self.0.queue.send(&serde_json::to_vec(value)?).await?)
    }

    async fn hear<T: for<'a> Deserialize<'a>>(&mut self) -> Result<T> {
        const STRANGER: &str = "the other end is not `verbstream bench`; run it at both ends";
        serde_json::from_slice(&self.1.0.recv().await?.context(STRANGER)?).context(STRANGER)
    }

    async fn work(&mut self, plan: Plan, role: Role) -> Result<Outcome> {
        verbstream_workloads::run(&plan.job()?, role, &mut self.0, &mut self.1).await
    }
}

async fn serve(connection: Connection) -> Result<BenchReport> {
    let mut end = End::new(connection);
    let plan = end.hear().await?;
    let outcome = end.work(plan, Role::Server).await?;
    end.say(&outcome.seconds).await?;
    let report = end.hear().await?;
    end.1.0.recv().await?;
    Ok(report)
}

async fn drive(connection: Connection, plan: Plan) -> Result<BenchReport> {
    let mut end = End::new(connection);
    end.say(&plan).await?;
    let outcome = end.work(plan, Role::Client).await?;
    let at_the_receiver: f64 = end.hear().await?;
    let seconds = if plan.measure == Measure::Rate { at_the_receiver } else { outcome.seconds };
    let messages_per_second = plan.count as f64 / seconds;
    let bytes_per_second = messages_per_second * plan.size as f64;
    let report = BenchReport {
        plan,
        seconds,
        messages_per_second,
        bytes_per_second,
        latency_ns: outcome.latency,
    };
    end.say(&report).await?;
    end.0.queue.shutdown().await?;
    Ok(report)
}

impl fmt::Display for BenchReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Plan { size, batch, count, .. } = self.plan;
        let Some(Latency { median, mean, p90, p99, p999, max }) = self.latency_ns else {
            writeln!(
                f,
                "{count} messages of {size} bytes, in batches of {batch}, in {:.3} s",
                self.seconds
            )?;
            return write!(
                f,
                "{}, {}",
                scaled(self.messages_per_second, "messages/s"),
                scaled(self.bytes_per_second, "B/s")
            );
        };
        writeln!(f, "{count} round trips of {size} bytes in {:.3} s; one way:", self.seconds)?;
        let rows = [
            ("p50", median),
            ("p90", p90),
            ("p99", p99),
            ("p99.9", p999),
            ("max", max),
            ("mean", mean),
        ];
        rows.into_iter()
            .try_for_each(|(name, ns)| writeln!(f, "  {name:6} {}", scaled(ns / 1e9, "s")))
    }
}
