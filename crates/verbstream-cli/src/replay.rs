//! `verbstream replay`.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use verbstream::Addr;
use verbstream_udp::capture::Reader;
use verbstream_udp::pace::{RecordedGaps, Schedule};

use crate::interrupt::Interrupt;
use crate::link::{Dialling, finish, open_sender};
use crate::pace;
use crate::report::{Drops, Format, Skipped, Summary};
use crate::stdio::{self, Blocking};

/// Send the UDP payloads of a capture file
///
/// Each payload is one message. All are sent to ADDR, whatever their recorded destination.
#[derive(Args, Debug)]
pub(crate) struct Replay {
    /// A pcap or pcapng file, plain or in gzip, lz4, xz or zstd; - is stdin
    file: PathBuf,
    /// The receiver, such as udp://127.0.0.1:7148 or shm://demo
    addr: Addr,
    /// Packets per second, instead of the recorded pace
    #[arg(long, value_parser = crate::units::rate, group = "pace")]
    rate: Option<f64>,
    /// Multiply the recorded pace by this
    #[arg(long, value_parser = crate::units::rate, group = "pace", default_value_t = 1.0)]
    speed: f64,
    /// Send as fast as possible
    #[arg(long, group = "pace")]
    fast: bool,
    /// Wait at most this long between two packets [default: as recorded]
    #[arg(long, value_name = "TIME", value_parser = crate::units::duration)]
    #[arg(conflicts_with_all = ["rate", "fast"])]
    max_gap: Option<Duration>,
    /// Send only the packets that went to these ports
    #[arg(long, value_name = "PORT", value_delimiter = ',')]
    port: Vec<u16>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    route: Dialling,
}

impl Replay {
    pub(crate) async fn run(self) -> Result<()> {
        Interrupt::exit_at_once()?;
        let name = || self.file.display().to_string();
        let file = match stdio::is_stdin(&self.file) {
            true => stdio::duplicate(io::stdin()),
            false => File::open(&self.file),
        };
        let file = file.with_context(name)?;
        let bar = progress_bar(&file)?;
        let mut reader = Reader::new(bar.wrap_read(Blocking(file))).with_context(name)?;
        if !self.port.is_empty() {
            reader = reader.port_filter(self.port.clone());
        }
        let sender = open_sender(&self.route.config()?, &self.addr).await?;
        let tx = sender.tx.clone();

        let (mut summary, mut schedule, mut gaps, start) =
            (Summary::default(), Schedule::default(), RecordedGaps::default(), Instant::now());
        let outcome = loop {
            let packet = match reader.next_packet() {
                Ok(Some(packet)) => packet,
                end => break end.map(drop).with_context(name),
            };
            let recorded = packet.timestamp.map(|time| gaps.before(time));
            pace::wait(&mut schedule, self.gap(recorded.unwrap_or_default()));
            if let Err(error) = tx.send(packet.payload).await {
                break Err(error).with_context(|| format!("packet {}", summary.packets + 1));
            }
            summary.packets += 1;
            summary.bytes += packet.payload.len() as u64;
        };
        let outcome = finish(sender, outcome).await;
        bar.finish_and_clear();
        let drops = reader.drops();
        summary.drops = Drops {
            malformed: drops.malformed,
            fragment: drops.fragment,
            truncated: drops.truncated,
            undecoded: drops.undecoded,
            ..Drops::default()
        };
        summary.skipped = Skipped::sum(
            reader.skipped().iter().map(|(protocol, frames)| (protocol.to_string(), *frames)),
        );
        let sent = tx.stats();
        (summary.send_dropped, summary.send_rejected) = (Some(sent.dropped), Some(sent.rejected));
        summary.seconds = start.elapsed().as_secs_f64();
        let printed = self.format.print(&summary);
        outcome.and(printed)
    }

    fn gap(&self, recorded: Duration) -> Duration {
        pace::seconds(match self.rate {
            _ if self.fast => 0.0,
            Some(rate) => 1.0 / rate,
            None => (recorded.as_secs_f64() / self.speed)
                .min(self.max_gap.map_or(f64::MAX, |gap| gap.as_secs_f64())),
        })
    }
}

/// It follows the bytes of the file, and shows only on a terminal.
fn progress_bar(file: &File) -> Result<ProgressBar> {
    let metadata = file.metadata()?;
    let (bar, template) = match metadata.is_file() {
        true => {
            (ProgressBar::new(metadata.len()), "{wide_bar} {bytes} of {total_bytes}, {eta} left")
        }
        false => (ProgressBar::no_length(), "{spinner} {bytes}"),
    };
    Ok(bar
        .with_style(ProgressStyle::with_template(template)?)
        .with_finish(ProgressFinish::AndClear))
}
