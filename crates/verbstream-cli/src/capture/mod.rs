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
use verbstream::{Addr, Batch, RecvQueue};
use verbstream_udp::capture::Writer;

use crate::backlog::{self, BATCH};
use crate::exit::Usage;
use crate::interrupt::Interrupt;
use crate::link::{Receiving, is_connection};
use crate::report::{Format, Summary};
use crate::stdio::{Blocking, is_stdout};
use output::Output;

/// How often the live line is drawn, and the file brought up to date.
const TICK: Duration = Duration::from_millis(250);
const NO_ADDRESS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

/// Receive and count packets, and optionally write them to a pcapng file
///
/// It runs until Ctrl-C, --count, --duration, or the end of its pcap:// inputs. The file has each
/// payload with its addresses and arrival time, in synthesized IP and UDP headers.
#[derive(Args, Debug)]
pub(crate) struct Capture {
    /// udp://, rdma-ud:// or pcap:// addresses
    #[arg(required = true, value_name = "ADDR")]
    addrs: Vec<Addr>,
    /// The pcapng file to write; - is stdout
    #[arg(short, long, value_name = "FILE")]
    write: Option<PathBuf>,
    /// Stop after this many packets
    #[arg(short, long, value_parser = crate::units::count::<u64>)]
    count: Option<u64>,
    /// Stop after this long, such as 10s
    #[arg(long, value_name = "TIME", value_parser = crate::units::duration)]
    duration: Option<Duration>,
    /// Use receive offload (GRO): faster, but joined packets share one timestamp and count as one drop
    #[arg(long)]
    offload: bool,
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
        let mut queues = Vec::new();
        for addr in &self.addrs {
            let text = format!(
                "capture needs a packet address, and {addr} is a connection; use `verbstream recv`"
            );
            ensure!(!is_connection(addr), Usage(text));
            queues.push(self.receiving.open(addr, self.offload).await?);
        }
        let output = self.write.as_deref().map(|path| Output::create(path, &self.addrs));
        let writer = output.transpose()?.map(Writer::new).transpose()?;
        let mut recorder =
            Recorder { writer, summary: Summary::default(), limit: self.count.unwrap_or(u64::MAX) };

        let start = Instant::now();
        let outcome = self.record(&mut queues, &mut recorder, interrupt).await;
        let flushed = recorder.flush();
        let mut summary = Summary { seconds: start.elapsed().as_secs_f64(), ..recorder.summary };
        summary.count_losses(&queues);
        let printed = match self.write.as_deref().is_some_and(is_stdout) {
            true => self.format.write(Blocking(io::stderr()), &summary),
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
        let mut deadline = pin!(tokio::time::sleep(self.duration.unwrap_or(Duration::MAX)));
        let (mut ticks, line) = (
            tokio::time::interval(TICK),
            ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear),
        );
        let mut last = (Instant::now(), recorder.summary.clone());
        while recorder.room() > 0 {
            tokio::select! {
                biased;
                () = interrupt.wait() => break,
                () = &mut deadline => break,
                _ = ticks.tick() => {
                    recorder.flush()?;
                    recorder.summary.count_losses(queues);
                    line.set_message(recorder.summary.rates_since(&last.1, last.0.elapsed()));
                    last = (Instant::now(), recorder.summary.clone());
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
            backlog::drain(rx, recorder.room() as u64, |batch| recorder.take(batch))?;
        }
        Ok(())
    }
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
