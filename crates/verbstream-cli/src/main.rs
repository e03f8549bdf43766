//! The `verbstream` command.
//!
//! Each subcommand runs on the main thread, where it may block on a file or a pipe. The drivers of
//! its connections have a thread of their own.

mod backlog;
mod bench;
mod capture;
mod check;
mod devices;
mod exit;
mod input;
mod interrupt;
mod link;
mod pace;
mod publish;
mod receipt;
mod recv;
mod replay;
mod report;
mod send;
mod stdio;
mod tls;
mod units;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::stdio::Blocking;

const AFTER_HELP: &str = "\
Addresses:
  shm://NAME            shared memory, on any Linux
  rdma://HOST:PORT      a reliable RDMA connection
  tcp://HOST:PORT       a TCP connection, in plain text without the --tls options
  auto://HOST:PORT      the first of shared memory, RDMA and TCP that works
  rdma-ud://HOST:PORT   RDMA datagrams, unicast or multicast
  udp://HOST:PORT       UDP packets: unicast, multicast or broadcast
  pcap://PATH           the UDP packets of a capture file (read only); pcap://- is stdin

Exit status:
  0 done, or the output pipe closed   1 any other failure   2 bad arguments
  3 no device, library or permission  4 the peer or link failed
  5 damaged or truncated capture      130 interrupted before the end

Set RUST_LOG=debug for the library's log.";

/// Send, receive and measure messages over RDMA, shared memory, TCP and UDP
#[derive(Debug, Parser)]
#[command(name = "verbstream", version, after_help = AFTER_HELP)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    Devices(devices::Devices),
    Check(check::Check),
    Recv(recv::Recv),
    Send(send::Send),
    Publish(publish::Publish),
    Bench(bench::Bench),
    Capture(capture::Capture),
    Replay(replay::Replay),
    /// Print a shell completion script
    ///
    /// For bash, add this to ~/.bashrc: source <(verbstream completions bash)
    Completions {
        /// The shell to print it for
        shell: Shell,
    },
}

impl Command {
    async fn run(self) -> Result<()> {
        // With a handler, a write past `ulimit -f` fails as on a full disk, and does not kill us.
        let _too_large = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
        match self {
            Self::Devices(command) => command.run(),
            Self::Check(command) => command.run().await,
            Self::Recv(command) => command.run().await,
            Self::Send(command) => command.run().await,
            Self::Publish(command) => command.run().await,
            Self::Bench(command) => command.run().await,
            Self::Capture(command) => command.run().await,
            Self::Replay(command) => command.run().await,
            Self::Completions { shell } => {
                // The generator panics if a write fails.
                let mut script = Vec::new();
                clap_complete::generate(
                    shell,
                    &mut Arguments::command(),
                    "verbstream",
                    &mut script,
                );
                Ok(Blocking(io::stdout()).write_all(&script)?)
            }
        }
    }
}

fn main() -> ExitCode {
    let command = Arguments::parse().command;
    // Faults are printed as errors anyway, so by default only the choice of auto://, the
    // warnings of udp:// and the clients that were refused for their TLS are logged.
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| {
        "verbstream::auto=info,verbstream::udp=warn,verbstream::refused=warn".into()
    });
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(|| report::Log)
        .with_ansi(io::stderr().is_terminal())
        .init();
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    exit::status(runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(command.run())))
}
