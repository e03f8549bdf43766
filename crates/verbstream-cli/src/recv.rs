//! `verbstream recv`.

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use clap::Args;
use verbstream::{Addr, Batch};

use crate::interrupt::Interrupt;
use crate::link::{Receiving, is_connection};
use crate::report::{Drops, note};

const BATCH: usize = 256;

/// Over a connection it takes one sender, and ends when that one does. Datagrams have no end, so
/// stop it with Ctrl-C or --count.
#[derive(Args, Debug)]
pub(crate) struct Recv {
    /// Where to listen, such as shm://demo or rdma://0.0.0.0:7471
    addr: Addr,
    /// End each message with a newline
    #[arg(long)]
    lines: bool,
    /// Stop after this many messages
    #[arg(short, long)]
    count: Option<u64>,
    #[command(flatten)]
    receiving: Receiving,
}

impl Recv {
    pub(crate) async fn run(self) -> Result<()> {
        let has_end = is_connection(&self.addr) || self.addr.scheme() == "pcap";
        let mut interrupt = if has_end {
            Interrupt::exit_at_once().map(|()| None)
        } else {
            Interrupt::catch().map(Some)
        }?;
        let mut rx = self.receiving.open(&self.addr).await?;
        let mut output = BufWriter::with_capacity(64 << 10, io::stdout().lock());
        let mut left = self.count.unwrap_or(u64::MAX);
        while left > 0 {
            let batch = tokio::select! {
                biased;
                Some(()) = futures::future::OptionFuture::from(interrupt.as_mut().map(Interrupt::wait)) => break,
                batch = rx.next_batch(left.min(BATCH as u64) as usize) => batch?,
            };
            let Some(batch) = batch else { break };
            left -= batch.len() as u64;
            self.write(&batch, &mut output).context("cannot write the output")?;
        }
        let drops = Drops::sum([rx.stats().drops]);
        if drops.total() > 0 {
            note(drops);
        }
        Ok(())
    }

    fn write(&self, batch: &Batch<'_>, output: &mut impl Write) -> io::Result<()> {
        let end: &[u8] = if self.lines { b"\n" } else { b"" };
        batch.iter().try_for_each(|message| {
            output.write_all(&message).and_then(|()| output.write_all(end))
        })?;
        output.flush()
    }
}
