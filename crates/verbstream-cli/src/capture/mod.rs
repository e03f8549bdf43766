//! `verbstream capture`.

mod output;

use std::future::poll_fn;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressFinish};
use tokio::signal::unix::{SignalKind, signal};
use verbstream::{Addr, Batch, RecvQueue};
use verbstream_udp::capture::Writer;

use crate::exit::Usage;
use crate::interrupt::Interrupt;
use crate::link::{Receiving, is_connection};
use crate::pace;
use crate::report::{Drops, Format, Summary};
use output::{Output, is_stdout};

const BATCH: usize = 256;
/// How often the live line is drawn, and the file brought up to date.
const TICK: Duration = Duration::from_millis(250);
const NO_ADDRESS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

/// It runs until Ctrl-C, a limit, or the end of every capture that it reads. The file has each
/// payload with its addresses and time, under made-up IP and UDP headers.
#[derive(Args, Debug)]
pub(crate) struct Capture {
    /// udp://, rdma-ud:// or pcap:// addresses
    #[arg(required = true, value_name = "ADDR")]
    addrs: Vec<Addr>,
    /// The pcapng file to write; - is the standard output
    #[arg(short, long, value_name = "FILE")]
    write: Option<PathBuf>,
    /// Stop after this many packets
    #[arg(short, long)]
    count: Option<u64>,
    /// Stop after this many seconds
    #[arg(long, value_name = "SECONDS", value_parser = pace::parse_positive)]
    duration: Option<f64>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    receiving: Receiving,
}

struct Recorder {
    writer: Option<Writer<Output>>,
    summary: Summary,
    limit: u64,
}

impl Capture {
    pub(crate) async fn run(self) -> Result<()> {
        let interrupt = Interrupt::catch()?;
        // Past a limit on the file's size, a write must fail as on a full disk, and not kill us.
        let _too_large = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
        let mut queues = Vec::new();
        for addr in &self.addrs {
            let text = format!("{addr} carries a connection, not packets; use `verbstream recv`");
            ensure!(!is_connection(addr), Usage(text));
            queues.push(self.receiving.open(addr).await?);
        }
        let output = self.write.as_deref().map(|path| Output::create(path, &self.addrs));
        let writer = output.transpose()?.map(Writer::new).transpose()?;
        let mut recorder =
            Recorder { writer, summary: Summary::default(), limit: self.count.unwrap_or(u64::MAX) };

        let start = Instant::now();
        let outcome = self.record(&mut queues, &mut recorder, interrupt).await;
        let flushed = recorder.flush();
        let summary = Summary {
            seconds: start.elapsed().as_secs_f64(),
            drops: drops(&queues),
            ..recorder.summary
        };
        let printed = match self.write.as_deref().is_some_and(is_stdout) {
            true => self.format.write(io::stderr(), &summary),
            false => self.format.print(&summary),
        };
        outcome.and(flushed).and(printed)
    }

    async fn record(
        &self,
        queues: &mut [RecvQueue],
        recorder: &mut Recorder,
        mut interrupt: Interrupt,
    ) -> Result<()> {
        let duration = self.duration.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let mut deadline = pin!(tokio::time::sleep(duration.unwrap_or(Duration::MAX)));
        let (mut ticks, line) = (
            tokio::time::interval(TICK),
            ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear),
        );
        let mut last = (Instant::now(), recorder.summary);
        while recorder.room() > 0 {
            tokio::select! {
                biased;
                () = interrupt.wait() => break,
                () = &mut deadline => break,
                _ = ticks.tick() => {
                    recorder.flush()?;
                    let (then, before) = std::mem::replace(&mut last, (Instant::now(), recorder.summary));
                    line.set_message(recorder.summary.rates_since(&before, then.elapsed(), drops(queues)));
                }
                more = poll_fn(|cx| recorder.poll_take(cx, queues)) => if !more? {
                    return Ok(());
                },
            }
        }
        // What had arrived by now belongs to the capture.
        for (rx, _) in
            queues.iter_mut().zip(&self.addrs).filter(|(_, addr)| addr.scheme() != "pcap")
        {
            if let waiting @ 1.. = rx.waiting()?.min(recorder.room()) {
                recorder.take(&rx.try_next_batch(waiting)?)?;
            }
        }
        Ok(())
    }
}

fn drops(queues: &[RecvQueue]) -> Drops {
    Drops::sum(queues.iter().map(|rx| rx.stats().drops))
}

impl Recorder {
    fn room(&self) -> usize {
        usize::try_from(self.limit - self.summary.packets).unwrap_or(usize::MAX)
    }

    /// Takes a batch from each queue that has one. Gives `false` once all have ended.
    fn poll_take(&mut self, cx: &mut Context<'_>, queues: &mut [RecvQueue]) -> Poll<Result<bool>> {
        let (mut took, mut open) = (false, false);
        for rx in queues {
            let most @ 1.. = self.room().min(BATCH) else { break };
            match rx.poll_next_batch(cx, most)? {
                Poll::Ready(Some(batch)) => took = self.take(&batch).map(|()| true)?,
                Poll::Ready(None) => {}
                Poll::Pending => open = true,
            }
        }
        if open && !took { Poll::Pending } else { Poll::Ready(Ok(took)) }
    }

    fn take(&mut self, batch: &Batch<'_>) -> Result<()> {
        for packet in batch {
            if let Some(writer) = &mut self.writer {
                let [source, destination] =
                    [packet.source(), packet.destination()].map(|at| at.unwrap_or(NO_ADDRESS));
                let time = packet.timestamp().unwrap_or_else(SystemTime::now);
                writer.write(&packet, source, destination, time).context(WRITE_FAILED)?;
            }
            self.summary.packets += 1;
            self.summary.bytes += packet.len() as u64;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.writer.as_mut().map_or(Ok(()), Writer::flush).context(WRITE_FAILED)
    }
}

const WRITE_FAILED: &str = "cannot write the capture, which ends with the last packet that fitted";
