//! The sender that every UDP receiver gets, and its search for the highest rate without loss.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use verbstream::{Addr, Config, Wait};
use verbstream_workloads::{Job, Outcome, Workload};

use super::progress::ProgressClient;
use crate::links::options::LinkOptions;

/// A batch is as many packets as fit in the longest write.
const BATCH_BYTES: usize = 65_507;
/// Paced trials after the one at full speed. They find the rate to within about 5%.
const STEPS: usize = 5;
/// A receiver whose count stands still for this long has lost the rest.
const QUIET: Duration = Duration::from_millis(15);
const ASK_EVERY: Duration = Duration::from_millis(1);

/// The packets are SPEAD-64-48, so that spead2 takes them: a header, four items, and a part of a heap.
const SPEAD_HEADER: [u8; 8] = [0x53, 4, 2, 6, 0, 0, 0, 4];
const SPEAD_LEN: usize = 40;
const HEAP_LEN: usize = 1 << 20;

pub(super) async fn run(job: &Job, address: &str, options: LinkOptions) -> Result<Outcome> {
    let addr: Addr = address.parse()?;
    ensure!(addr.ip().is_some_and(|ip| ip.is_loopback()), "{addr} is not on loopback");
    let mut sender = Sender {
        progress: ProgressClient::connect(addr.port().context("the address has no port")?)?,
        config: Config::new().wait(Wait::Sleep).udp_offload(!options.no_gso),
        addr,
        packets: vec![0; BATCH_BYTES / job.size * job.size],
        size: job.size,
        sent: 0,
    };
    match job.workload {
        Workload::Rate => {
            sender.trial(job.warm_up(), None).await?;
            sender.search(job.count).await
        }
        Workload::Paced if job.interval_us > 0 => {
            let rate = Some(1e6 / job.interval_us as f64);
            sender.trial(job.warm_up(), rate).await?;
            sender.trial(job.count, rate).await
        }
        _ => bail!("over UDP, choose `rate`, or `paced` with --interval-us"),
    }
}

struct Sender {
    addr: Addr,
    config: Config,
    progress: ProgressClient,
    packets: Vec<u8>,
    size: usize,
    sent: u64,
}

impl Sender {
    /// The fastest trial that lost nothing.
    async fn search(&mut self, count: u64) -> Result<Outcome> {
        let rate = |outcome: &Outcome| outcome.messages as f64 / outcome.seconds;
        let full_speed = self.trial(count, None).await?;
        if full_speed.messages == count {
            return Ok(full_speed);
        }
        let (mut low, mut high) = (0.0, count as f64 / full_speed.seconds);
        let mut pace = rate(&full_speed);
        let mut best: Option<Outcome> = None;
        // Past the steps it goes on only while every trial has lost some, and the timeout ends that.
        for step in 1.. {
            let outcome = self.trial(count, Some(pace)).await?;
            if outcome.messages == count {
                low = pace;
                best = best.filter(|best| rate(best) > rate(&outcome)).or(Some(outcome));
            } else {
                high = pace;
            }
            if best.is_some() && (step >= STEPS || high - low < 0.03 * low) {
                break;
            }
            pace = if best.is_some() { (low + high) / 2.0 } else { 0.8 * high };
        }
        best.context("every trial lost packets")
    }

    /// Sends `count` packets, and says how many arrived. The clock stops when the receiver has the
    /// last, so a backlog in its socket is no gain.
    async fn trial(&mut self, count: u64, pace: Option<f64>) -> Result<Outcome> {
        let mut config = self.config.clone();
        if let Some(pace) = pace {
            config = config.packets_per_second(pace.max(1.0) as u64);
        }
        let tx = config.sender(&self.addr).await?;
        let (before, start, end) = (self.progress.ask()?, Instant::now(), self.sent + count);
        while self.sent < end {
            let batch = (BATCH_BYTES / self.size).min((end - self.sent) as usize);
            let packets = &mut self.packets[..batch * self.size];
            for packet in packets.chunks_exact_mut(self.size) {
                stamp(packet, self.sent);
                self.sent += 1;
            }
            tx.send_batch(packets.chunks_exact(self.size)).await?;
        }
        tx.shutdown().await?;
        let (mut after, mut changed) = (self.progress.ask()?, Instant::now());
        while after.packets - before.packets < count && changed.elapsed() < QUIET {
            std::thread::sleep(ASK_EVERY);
            let now = self.progress.ask()?;
            if now.packets > after.packets {
                (after, changed) = (now, Instant::now());
            }
        }
        Ok(Outcome {
            messages: after.packets - before.packets,
            seconds: (changed - start).as_secs_f64(),
            receiver_cpu_seconds: Some((after.cpu - before.cpu).as_secs_f64()),
            ..Outcome::default()
        })
    }
}

/// Makes `packet` the one numbered `number` of the stream.
fn stamp(packet: &mut [u8], number: u64) {
    let len = (packet.len() - SPEAD_LEN) as u64;
    let in_heap = HEAP_LEN as u64 / len;
    // The heap's number and length, then the payload's offset and length.
    let items = [number / in_heap + 1, in_heap * len, number % in_heap * len, len];
    let words = packet.as_chunks_mut().0;
    words[0] = SPEAD_HEADER;
    for (id, value) in (1..).zip(items) {
        words[id] = (1 << 63 | (id as u64) << 48 | value).to_be_bytes();
    }
}
