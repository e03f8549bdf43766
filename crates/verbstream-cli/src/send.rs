//! `verbstream send`.

use std::io::{self, BufRead, BufReader, Read};
use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use clap::Args;
use verbstream::{Addr, SendQueue};

use crate::exit::Usage;
use crate::interrupt::Interrupt;
use crate::link::{Route, finish, open_sender};
use crate::pace::{self, Schedule};

/// It crosses any IPv6 path unfragmented, and so nearly any path.
const UDP_CHUNK: usize = 1232;

/// Over a connection it succeeds only once the receiver has everything. Datagrams are lost if they
/// come faster than the receiver takes them, so give those a --rate.
#[derive(Args, Debug)]
pub(crate) struct Send {
    /// The receiver, such as shm://demo or rdma://192.0.2.2:7471
    addr: Addr,
    /// Make each line a message, without its newline
    #[arg(long)]
    lines: bool,
    /// The most bytes in a message [default: what the transport sends in one piece]
    #[arg(long, value_name = "BYTES", conflicts_with = "lines")]
    size: Option<NonZeroUsize>,
    /// Messages a second [default: as fast as they go]
    #[arg(long, value_parser = pace::parse_positive)]
    rate: Option<f64>,
    #[command(flatten)]
    route: Route,
}

impl Send {
    pub(crate) async fn run(self) -> Result<()> {
        Interrupt::exit_at_once()?;
        let tx = open_sender(&self.route.config(), &self.addr).await?;
        finish(&tx, self.send_input(&tx).await).await
    }

    async fn send_input(&self, tx: &SendQueue) -> Result<()> {
        let limit = tx.max_message_size();
        let usual = if self.addr.scheme() == "udp" { UDP_CHUNK } else { tx.max_reserve() };
        let size = self.size.map_or(usual.min(limit), NonZeroUsize::get);
        ensure!(
            size <= limit,
            Usage(format!("{} takes messages of up to {limit} bytes; lower --size", self.addr))
        );

        let mut input = BufReader::with_capacity(size.max(64 << 10), io::stdin().lock());
        let (mut message, mut schedule) = (Vec::new(), Schedule::default());
        for number in 0.. {
            message.clear();
            let read = if self.lines {
                read_line(&mut input, limit, &mut message)
            } else {
                read_some(&mut input, size, &mut message)
            };
            if !read.context("cannot read the input")? {
                break;
            }
            if message.len() > limit {
                let text = format!(
                    "line {} has more than the {limit} bytes of a message; leave out --lines",
                    number + 1
                );
                return Err(Usage(text).into());
            }
            self.rate.inspect(|&rate| schedule.wait_until(pace::due(number, rate)));
            tx.send(&message).await?;
        }
        Ok(())
    }
}

/// Gives whether there was a line. One that is too long is read to just past `limit`.
fn read_line(input: &mut impl BufRead, limit: usize, line: &mut Vec<u8>) -> io::Result<bool> {
    let len = input.take(limit as u64 + 1).read_until(b'\n', line)?;
    line.pop_if(|last| *last == b'\n');
    Ok(len > 0)
}

/// Takes what is at hand, so that typed input leaves at once.
fn read_some(input: &mut impl BufRead, most: usize, into: &mut Vec<u8>) -> io::Result<bool> {
    let ready = input.fill_buf()?;
    into.extend_from_slice(&ready[..ready.len().min(most)]);
    input.consume(into.len());
    Ok(!into.is_empty())
}
