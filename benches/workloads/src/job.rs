//! What a pair of workers is asked to do.

use std::fmt::Display;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};

use crate::payload::LINE;

/// Starts the line on which a listening server gives its address.
pub const READY: &str = "ready ";

/// Tells the harness, or a person, where the client should connect.
pub fn announce(address: impl Display) {
    println!("{READY}{address}");
}

/// The pattern of traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Workload {
    /// The client sends as fast as it can; the server holds the clock
    Rate,
    /// As rate, with lengths from 16 to 112 bytes and one writer
    Mixed,
    /// As rate, but the client writes every byte into memory that the link lends it
    Loans,
    /// As loans, but only the first 64 bytes are written and read
    HandOver,
    /// The server echoes each message; the client times the round trips
    PingPong,
    /// The client sends a time stamp at each interval; the server times its arrival
    Paced,
}

/// Which of the two processes this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Role {
    /// Listens, and receives or echoes
    Server,
    /// Connects, and sends
    Client,
}

/// The settings that both ends must share.
#[derive(Args, Clone, Copy, Debug)]
pub struct Job {
    /// The pattern of traffic
    pub workload: Workload,
    /// Timed messages; a tenth as many go first, to warm up
    #[arg(long, default_value_t = 1_000_000)]
    pub count: u64,
    /// Bytes in a message, a multiple of 64
    #[arg(long, default_value_t = 64)]
    pub size: usize,
    /// Messages in a send call
    #[arg(long, default_value_t = 1)]
    pub send_batch: usize,
    /// The most messages in a receive call
    #[arg(long, default_value_t = 64)]
    pub receive_batch: usize,
    /// Writers that share the count
    #[arg(long, default_value_t = 1)]
    pub writers: u8,
    /// Microseconds from one paced message or ping to the next
    #[arg(long, default_value_t = 0)]
    pub interval_us: u64,
    /// Seconds after which a worker gives up
    #[arg(long, default_value_t = 60)]
    pub timeout: u64,
}

impl Job {
    /// Checks the settings, and ends the process after the timeout. That bounds every wait of a
    /// worker without a timer in the loops that are measured.
    pub fn begin(&self) -> Result<()> {
        ensure!(
            self.size > 0 && self.size.is_multiple_of(LINE),
            "--size must be a multiple of {LINE}"
        );
        ensure!(
            self.count > 0 && self.send_batch > 0 && self.receive_batch > 0 && self.writers > 0,
            "the count, the batch sizes and the writers must be at least 1"
        );
        let seconds = self.timeout;
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_secs(seconds));
            eprintln!("not done after {seconds} s: lower --count or raise --timeout");
            std::process::exit(124);
        });
        Ok(())
    }

    /// Messages that go before the clock starts.
    pub fn warm_up(&self) -> u64 {
        self.count.div_ceil(10)
    }
}
