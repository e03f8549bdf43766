//! `verbstream check`.

mod client;
mod host;
mod report;
mod server;
mod steps;

use anyhow::{Result, ensure};
use clap::Args;
use verbstream::Addr;

use crate::exit::{ChecksFailed, Usage};
use crate::interrupt::Interrupt;
use crate::link::{Dialling, is_connection};
use crate::report::{Format, note};
use host::Counters;

/// Test every feature of a connection, and report the results
///
/// It takes under a minute, and checks every byte. By default both ends run here. Between two
/// machines, give one --listen and the other --connect. The exit status is 4 if a check fails, and 3
/// if this machine cannot connect at all.
#[derive(Args, Debug)]
pub(crate) struct Check {
    /// An rdma://, tcp://, auto:// or shm:// address
    addr: Addr,
    /// Run only the listening end
    #[arg(long, conflicts_with = "connect")]
    listen: bool,
    /// Run only the connecting end
    #[arg(long)]
    connect: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    route: Dialling,
}

impl Check {
    pub(crate) async fn run(self) -> Result<()> {
        Interrupt::exit_at_once()?;
        let addr = &self.addr;
        let usage =
            format!("{addr} has no connections to check; use rdma://, tcp://, auto:// or shm://");
        ensure!(is_connection(addr), Usage(usage));
        let (config, counters) = (self.route.config()?, Counters::read());
        let (report, refusal) = if self.connect {
            client::run(&config, addr, &counters).await
        } else if self.listen {
            let listener = config.listen(addr).await?;
            note(format_args!("listening on {}", listener.local_addr()));
            (server::run(listener, counters).await?, None)
        } else {
            let listener = config.listen(addr).await?;
            let addr = listener.local_addr();
            tokio::spawn(server::run(listener, counters.clone()));
            client::run(&config, &addr, &counters).await
        };
        self.format.print(&report)?;
        refusal.map_or(Ok(()), Err)?;
        ensure!(report.failures() == 0, ChecksFailed(report.failures()));
        Ok(())
    }
}
