//! The load on a key-value server: clients that pipeline, and a quiet one that times its requests.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinHandle, JoinSet, LocalSet};
use verbstream_workloads::{Job, Latency, Outcome, Rx, Tx};

/// A client sends this many requests at once, each for another key.
const BURST: usize = 256;
const BURSTS_IN_FLIGHT: u64 = 2;
/// From one of the quiet client's answers to its next request.
const QUIET_PAUSE: Duration = Duration::from_micros(500);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    WarmUp,
    Timed,
    Over,
}

/// One burst, and the answers that it must get.
struct Script {
    requests: Vec<Vec<u8>>,
    answers: Vec<Vec<u8>>,
}

impl Script {
    fn new(is_set: fn(usize) -> bool) -> Self {
        let exchange = |key| match (is_set(key), format!("the value of {key:03}")) {
            (true, value) => (format!("set key-{key:03} {value}").into_bytes(), b"ok".to_vec()),
            (false, value) => (format!("get key-{key:03}").into_bytes(), value.into_bytes()),
        };
        let (requests, answers) = (0..BURST).map(exchange).unzip();
        Self { requests, answers }
    }

    async fn play(&self, (tx, rx): &mut (impl Tx, impl Rx), bursts: u64) -> Result<()> {
        let (mut sent, mut answered, mut wrong) = (0, 0, 0);
        while answered < bursts * BURST as u64 {
            while sent < bursts.min(answered / BURST as u64 + BURSTS_IN_FLIGHT) {
                tx.send_all(&self.requests).await?;
                sent += 1;
            }
            let check = |answer: &[u8]| {
                wrong += u64::from(answer != self.answers[answered as usize % BURST]);
                answered += 1;
            };
            rx.receive(BURST, check).await?;
        }
        ensure!(wrong == 0, "{wrong} answers were wrong");
        Ok(())
    }
}

pub(super) async fn run<T, R, F>(
    job: &Job,
    busy: u32,
    connect: impl Fn() -> F + Send + 'static,
) -> Result<Outcome>
where
    T: Tx + 'static,
    R: Rx + 'static,
    F: Future<Output = Result<(T, R)>>,
{
    ensure!(busy > 0, "--peers must be at least 1");
    let job = *job;
    on_own_thread(async move || {
        let mut clients = Vec::new();
        for _ in 0..busy {
            clients.push(connect().await?);
        }
        // The quiet client fills the store. On a thread of its own, its times leave out the turns
        // of the other clients' tasks.
        let (phase, seen_by_quiet) = watch::channel(Phase::WarmUp);
        let (filled, is_filled) = oneshot::channel();
        let quiet = on_own_thread(async move || {
            let mut client = connect().await?;
            Script::new(|_| true).play(&mut client, 1).await?;
            let _ = filled.send(());
            time_requests(&mut client, &seen_by_quiet).await
        });
        // If it has failed, awaiting it says why.
        if is_filled.await.is_err() {
            return quiet.await?.map(|_| Outcome::default());
        }

        let bursts = |requests: u64| requests.div_ceil(u64::from(busy) * BURST as u64);
        let clients = play_all(clients, bursts(job.warm_up())).await?;
        phase.send_replace(Phase::Timed);
        let start = Instant::now();
        let _clients = play_all(clients, bursts(job.count)).await?;
        let seconds = start.elapsed().as_secs_f64();
        phase.send_replace(Phase::Over);
        let messages = bursts(job.count) * u64::from(busy) * BURST as u64;
        Ok(Outcome { messages, seconds, quiet_client: Some(quiet.await??), ..Outcome::default() })
    })
    .await?
}

fn on_own_thread<T: Send + 'static>(
    work: impl AsyncFnOnce() -> Result<T> + Send + 'static,
) -> JoinHandle<Result<T>> {
    tokio::task::spawn_blocking(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        LocalSet::new().block_on(&runtime, work())
    })
}

/// Runs each client in a task, and gives them back.
async fn play_all<T: Tx + 'static, R: Rx + 'static>(
    clients: Vec<(T, R)>,
    bursts: u64,
) -> Result<Vec<(T, R)>> {
    let (script, mut tasks) = (Rc::new(Script::new(|key| key % 8 == 0)), JoinSet::new());
    for mut client in clients {
        let script = script.clone();
        tasks.spawn_local(async move { script.play(&mut client, bursts).await.map(|()| client) });
    }
    tasks.join_all().await.into_iter().collect()
}

async fn time_requests(
    client: &mut (impl Tx, impl Rx),
    phase: &watch::Receiver<Phase>,
) -> Result<Latency> {
    let mut times = Vec::new();
    loop {
        tokio::time::sleep(QUIET_PAUSE).await;
        phase.has_changed().context("the other clients have failed")?;
        let now = *phase.borrow();
        // A run may be too short for even one request.
        if now == Phase::Over && !times.is_empty() {
            return Latency::of(times).context("no request was timed");
        }
        let time = round_trip(client).await?;
        times.extend((now != Phase::WarmUp).then_some(time.as_nanos() as f64));
    }
}

async fn round_trip((tx, rx): &mut (impl Tx, impl Rx)) -> Result<Duration> {
    let (start, mut is_right) = (Instant::now(), false);
    tx.send(b"get key-001").await?;
    rx.receive(1, |answer| is_right = answer == b"the value of 001").await?;
    ensure!(is_right, "the quiet client's answer was wrong");
    Ok(start.elapsed())
}
