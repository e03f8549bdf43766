//! `verbstream recv`.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use futures::future::OptionFuture;
use verbstream::{Addr, Batch, RecvQueue};

use crate::backlog::{self, BATCH};
use crate::interrupt::Interrupt;
use crate::link::{Receiving, is_connection};
use crate::receipt;
use crate::report::{Drops, Skipped, note};
use crate::stdio::Blocking;

/// Listen or subscribe, and write the messages received to stdout
///
/// Over a connection, it accepts one sender and exits at its EOF. Datagrams have no EOF, so stop it
/// with Ctrl-C or --count.
#[derive(Args, Debug)]
pub(crate) struct Recv {
    /// Where to listen, such as shm://demo or rdma://0.0.0.0:7471
    addr: Addr,
    /// Connect to the address in place of listening, as to `publish`
    #[arg(long)]
    connect: bool,
    /// With --connect, try for so long, such as 30s, while nobody listens
    #[arg(long, value_name = "TIME", requires = "connect", value_parser = crate::units::duration)]
    wait: Option<Duration>,
    /// End each message with a newline
    #[arg(long)]
    lines: bool,
    /// Stop after this many messages
    #[arg(short, long, value_parser = crate::units::count::<u64>)]
    count: Option<u64>,
    #[command(flatten)]
    receiving: Receiving,
}

impl Recv {
    pub(crate) async fn run(self) -> Result<()> {
        let has_end = is_connection(&self.addr) || self.addr.scheme() == "pcap";
        let interrupt = if has_end {
            Interrupt::exit_at_once().map(|()| None)
        } else {
            Interrupt::catch().map(Some)
        }?;
        let (mut rx, back) = if self.connect {
            (self.receiving.subscribe(&self.addr, self.wait).await?, None)
        } else {
            self.receiving.open_for_receipt(&self.addr).await?
        };
        let has_ended = self.copy(&mut rx, interrupt).await?;
        let (stats, skipped) = (rx.stats(), Skipped::sum(rx.skipped()));
        drop(rx);
        if let Some(back) = back {
            receipt::give(back, stats.messages).await;
        }
        if stats.drops.lagged > 0 {
            note(format_args!(
                "{} messages were skipped, since this subscriber fell behind",
                stats.drops.lagged
            ));
        }
        let drops = Drops::sum([stats.drops]);
        if drops.total() > 0 {
            note(drops);
        }
        if !skipped.is_empty() {
            note(skipped);
        } else if has_ended && self.addr.scheme() == "pcap" && stats.messages + drops.total() == 0 {
            note("the capture has no frames");
        }
        Ok(())
    }

    /// Returns whether the input has ended.
    async fn copy(&self, rx: &mut RecvQueue, mut interrupt: Option<Interrupt>) -> Result<bool> {
        let mut output = BufWriter::with_capacity(64 << 10, Blocking(io::stdout()));
        let mut write =
            |batch: &Batch<'_>| self.write(batch, &mut output).context("cannot write the output");
        let mut left = self.count.unwrap_or(u64::MAX);
        while left > 0 {
            let batch = tokio::select! {
                biased;
                Some(()) = OptionFuture::from(interrupt.as_mut().map(Interrupt::wait)) => break,
                batch = rx.next_batch(left.min(BATCH as u64) as usize) => batch?,
            };
            let Some(batch) = batch else { return Ok(true) };
            left -= batch.len() as u64;
            write(&batch)?;
        }
        backlog::drain(rx, left, write).map(|()| false)
    }

    fn write(&self, batch: &Batch<'_>, output: &mut impl Write) -> io::Result<()> {
        let end: &[u8] = if self.lines { b"\n" } else { b"" };
        batch.iter().try_for_each(|message| {
            output.write_all(&message).and_then(|()| output.write_all(end))
        })?;
        output.flush()
    }
}
