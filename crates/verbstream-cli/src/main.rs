//! The `verbstream` command.
//!
//! Each subcommand runs on the main thread, where it may block on a file or a pipe. The drivers of
//! its connections have a thread of their own.

mod bench;
mod capture;
mod check;
mod devices;
mod exit;
mod interrupt;
mod link;
mod pace;
mod recv;
mod replay;
mod report;
mod send;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use tracing_subscriber::EnvFilter;

const AFTER_HELP: &str = "\
Addresses:
  shm://NAME            shared memory, on any Linux
  rdma://HOST:PORT      a reliable RDMA connection
  tcp://HOST:PORT       the same over TCP, neither encrypted nor authenticated
  auto://HOST:PORT      the best of shared memory, RDMA and TCP; it says which, and why
  rdma-ud://HOST:PORT   RDMA datagrams, multicast too
  udp://HOST:PORT       UDP packets, multicast too
  pcap://PATH           the UDP packets of a capture, to receive; pcap://- is the standard input

Exit status:
  0 done, or the output pipe closed   1 any other failure   2 bad arguments
  3 this machine lacks something      4 the peer or link failed
  5 a bad or cut-off capture          130 interrupted before the end

Set RUST_LOG=debug to see connections come and go.";

/// Messages over RDMA, shared memory and UDP
#[derive(Debug, Parser)]
#[command(name = "verbstream", version, after_help = AFTER_HELP)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// List the RDMA devices, and what stands in the way of using them
    Devices(devices::Devices),
    /// Try all that a connection does, and say what works
    Check(check::Check),
    /// Listen, and copy what arrives to the standard output
    Recv(recv::Recv),
    /// Connect, and send the standard input
    Send(send::Send),
    /// Measure the rate or the latency of a connection
    Bench(bench::Bench),
    /// Count packets, and write them to a pcapng file
    Capture(capture::Capture),
    /// Send the UDP payloads of a capture file
    Replay(replay::Replay),
}

impl Command {
    async fn run(self) -> Result<()> {
        match self {
            Self::Devices(command) => command.run(),
            Self::Check(command) => command.run().await,
            Self::Recv(command) => command.run().await,
            Self::Send(command) => command.run().await,
            Self::Bench(command) => command.run().await,
            Self::Capture(command) => command.run().await,
            Self::Replay(command) => command.run().await,
        }
    }
}

fn main() -> ExitCode {
    let command = Arguments::parse().command;
    // Faults are printed as errors anyway, so by default only the choice of auto:// is logged.
    let filter =
        EnvFilter::try_from_default_env().unwrap_or_else(|_| "verbstream::auto=info".into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .init();
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    exit::status(runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(command.run())))
}
