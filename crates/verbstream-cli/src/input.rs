//! Turns the standard input into messages.

use std::io::{self, BufRead, BufReader, Read, Stdin};
use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use clap::Args;
use verbstream::{Addr, SendQueue};
use verbstream_udp::pace::Schedule;

use crate::exit::Usage;
use crate::pace;
use crate::report::note;
use crate::stdio::Blocking;

/// It crosses any IPv6 path unfragmented, and so nearly any path.
const UDP_CHUNK: usize = 1232;

#[derive(Args, Debug)]
pub(crate) struct Messages {
    /// Make each line a message, without its newline
    #[arg(long)]
    lines: bool,
    /// The largest message; each is filled from the input that is ready [default: by transport]
    #[arg(long, value_name = "BYTES", value_parser = crate::units::size::<NonZeroUsize>, conflicts_with = "lines")]
    size: Option<NonZeroUsize>,
    /// Wait for this many bytes, and send them as one message
    #[arg(long, value_name = "BYTES", value_parser = crate::units::size::<NonZeroUsize>, conflicts_with_all = ["lines", "size"])]
    record_size: Option<NonZeroUsize>,
    /// Messages per second [default: no limit]
    #[arg(long, value_parser = crate::units::rate)]
    rate: Option<f64>,
}

impl Messages {
    pub(crate) async fn send(&self, addr: &Addr, tx: &SendQueue) -> Result<()> {
        let limit = tx.max_message_size();
        let usual = if addr.scheme() == "udp" { UDP_CHUNK } else { tx.max_reserve() };
        let size = self.record_size.or(self.size).map_or(usual.min(limit), NonZeroUsize::get);
        let option = if self.record_size.is_some() { "--record-size" } else { "--size" };
        ensure!(
            size <= limit,
            Usage(format!("{addr} takes messages of up to {limit} bytes; lower {option}"))
        );

        let mut input =
            Input { bytes: BufReader::with_capacity(64 << 10, Blocking(io::stdin())), end: None };
        let (mut message, mut schedule) = (Vec::new(), Schedule::default());
        for number in 0_u64.. {
            message.clear();
            let read = if self.lines {
                read_line(&mut input.bytes, limit, &mut message)
            } else {
                input.fill(&mut message, size, self.record_size.is_some())
            };
            if !read.context("cannot read the input")? {
                break;
            }
            if message.len() > limit {
                let text = format!(
                    "line {} is longer than the largest message, {limit} bytes; send without --lines",
                    number + 1
                );
                return Err(Usage(text).into());
            }
            if self.record_size.is_some() && message.len() < size {
                note(format_args!("the last record has only {} of {size} bytes", message.len()));
            }
            self.rate.inspect(|&rate| pace::wait(&mut schedule, pace::seconds(1.0 / rate)));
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

struct Input {
    bytes: BufReader<Blocking<Stdin>>,
    /// How it ended, which is reported after the bytes before that. A terminal says so only once.
    end: Option<io::Result<()>>,
}

impl Input {
    /// Reads up to `size` bytes, and gives whether there were any. Unless it `waits` for all, it stops
    /// when no more are ready, so that typed input leaves at once.
    fn fill(&mut self, message: &mut Vec<u8>, size: usize, waits: bool) -> io::Result<bool> {
        while message.len() < size && self.end.is_none() {
            let must_read = self.bytes.buffer().is_empty();
            if must_read && !waits && !message.is_empty() && !self.bytes.get_ref().is_readable() {
                break;
            }
            match self.bytes.fill_buf() {
                Ok(ready @ [_, ..]) => {
                    let len = ready.len().min(size - message.len());
                    message.extend_from_slice(&ready[..len]);
                    self.bytes.consume(len);
                }
                end => self.end = Some(end.map(drop)),
            }
        }
        self.end.take_if(|_| message.is_empty()).unwrap_or(Ok(())).map(|()| !message.is_empty())
    }
}
