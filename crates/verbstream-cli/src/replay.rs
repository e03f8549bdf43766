//! `verbstream replay`.

use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use verbstream::Addr;
use verbstream_udp::capture::Reader;

use crate::interrupt::Interrupt;
use crate::link::{Route, finish, open_sender};
use crate::pace::{self, Schedule};
use crate::report::{Drops, Format, Summary};

/// Each payload is one message. They all go to ADDR, wherever they went at first.
#[derive(Args, Debug)]
pub(crate) struct Replay {
    /// A pcap or pcapng file, perhaps gzipped; - is the standard input
    file: PathBuf,
    /// The receiver, such as udp://127.0.0.1:7148 or shm://demo
    addr: Addr,
    /// Packets a second, in place of the recorded pace
    #[arg(long, value_parser = pace::parse_positive, group = "pace")]
    rate: Option<f64>,
    /// This many times the recorded pace
    #[arg(long, value_parser = pace::parse_positive, group = "pace", default_value_t = 1.0)]
    speed: f64,
    /// As fast as they go
    #[arg(long, group = "pace")]
    fast: bool,
    /// Send only the packets that went to these ports
    #[arg(long, value_name = "PORT", value_delimiter = ',')]
    port: Vec<u16>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    route: Route,
}

impl Replay {
    pub(crate) async fn run(self) -> Result<()> {
        Interrupt::exit_at_once()?;
        let path =
            if self.file.as_os_str() == "-" { "/dev/stdin".into() } else { self.file.clone() };
        let name = || self.file.display().to_string();
        let file = File::open(path).with_context(name)?;
        let bar = progress_bar(&file)?;
        let mut reader = Reader::new(bar.wrap_read(file)).with_context(name)?;
        if !self.port.is_empty() {
            reader = reader.port_filter(self.port.clone());
        }
        let tx = open_sender(&self.route.config(), &self.addr).await?;

        let (mut summary, mut schedule, mut first, start) =
            (Summary::default(), Schedule::default(), None, Instant::now());
        let outcome = loop {
            let packet = match reader.next_packet() {
                Ok(Some(packet)) => packet,
                end => break end.map(drop).with_context(name),
            };
            let recorded = packet
                .timestamp
                .and_then(|time| time.duration_since(*first.get_or_insert(time)).ok());
            schedule.wait_until(self.due(summary.packets, recorded.unwrap_or_default()));
            if let Err(error) = tx.send(packet.payload).await {
                break Err(error).with_context(|| format!("packet {}", summary.packets + 1));
            }
            summary.packets += 1;
            summary.bytes += packet.payload.len() as u64;
        };
        let outcome = finish(&tx, outcome).await;
        bar.finish_and_clear();
        let drops = reader.drops();
        summary.drops = Drops {
            malformed: drops.malformed,
            fragment: drops.fragment,
            truncated: drops.truncated,
            ..Drops::default()
        };
        summary.seconds = start.elapsed().as_secs_f64();
        let printed = self.format.print(&summary);
        outcome.and(printed)
    }

    fn due(&self, number: u64, recorded: Duration) -> Duration {
        match self.rate {
            _ if self.fast => Duration::ZERO,
            Some(rate) => pace::due(number, rate),
            None => Duration::try_from_secs_f64(recorded.as_secs_f64() / self.speed)
                .unwrap_or(Duration::MAX),
        }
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
