//! The settings of a benchmark run.

use std::net::{IpAddr, UdpSocket};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;

/// The root of the checkout that this binary was built from.
pub(crate) fn project_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the crate is inside the workspace")
}

#[derive(Args, Debug)]
pub(crate) struct Options {
    /// Runs of each case [default: the row's own]
    #[arg(long, short, value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) runs: Option<u32>,
    /// Runs only the cases whose name contains one of these
    #[arg(long, value_delimiter = ',')]
    pub(crate) only: Vec<String>,
    /// Multiplies the number of messages in a run
    #[arg(long, default_value_t = 1.0)]
    pub(crate) scale: f64,
    /// The core of the server, then those of the client [default: the first two allowed]
    #[arg(long, value_delimiter = ',')]
    pub(crate) cpus: Vec<usize>,
    /// Seconds after which a run is stopped
    #[arg(long, default_value_t = 30)]
    pub(crate) timeout: u64,
    /// Where the tables, plots and JSON go [default: target/bench]
    #[arg(long)]
    out: Option<PathBuf>,
    /// The ucx_perftest to run
    #[arg(long, env = "UCX_PERFTEST", default_value = "ucx_perftest")]
    pub(crate) ucx_perftest: PathBuf,
    /// The iceoryx2 peer to run [default: the release build in benches/peers/iceoryx2]
    #[arg(long, env = "ICEORYX2_PEER")]
    pub(crate) iceoryx2_peer: Option<PathBuf>,
    /// The Python that has spead2
    #[arg(long, env = "SPEAD2_PYTHON", default_value = "python3")]
    pub(crate) spead2_python: PathBuf,
    /// The async-rdma peer to run [default: the release build in crates/verbstream-async-rdma]
    #[arg(long, env = "ASYNC_RDMA_PEER")]
    pub(crate) async_rdma_peer: Option<PathBuf>,
    /// Runs the rdma rows in one boot of the Soft-RoCE lab
    #[arg(long)]
    pub(crate) lab: bool,
    #[arg(long, hide = true)]
    pub(crate) inside_lab: bool,
    #[command(flatten)]
    pub(crate) rdma: RdmaEnds,
}

impl Options {
    pub(crate) fn out(&self) -> Result<PathBuf> {
        let out = self.out.clone().unwrap_or_else(|| project_root().join("target/bench"));
        Ok(std::path::absolute(out)?)
    }

    pub(crate) fn selects(&self, case: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|part| case.contains(part))
    }

    /// A multiple of 64, since perftest wants whole lists of work requests.
    pub(crate) fn scaled(&self, count: u64) -> u64 {
        ((count as f64 * self.scale) as u64).max(1).next_multiple_of(64)
    }
}

/// The two RDMA ports of this machine. The defaults are the lab's.
#[derive(Args, Debug)]
#[command(next_help_heading = "RDMA")]
pub(crate) struct RdmaEnds {
    /// The server's device
    #[arg(long, default_value = "rxe0")]
    pub(crate) server_device: String,
    /// The client's device
    #[arg(long, default_value = "rxe1")]
    pub(crate) client_device: String,
    /// The address of the server's device
    #[arg(long, default_value = "192.0.2.1")]
    pub(crate) server_ip: IpAddr,
    /// The address of the client's device
    #[arg(long, default_value = "192.0.2.2")]
    pub(crate) client_ip: IpAddr,
    /// The GID index, for the peers that do not use rdma_cm
    #[arg(long, default_value_t = 1)]
    pub(crate) gid_index: u8,
}

impl RdmaEnds {
    /// Makes sure that both ends are on this machine, before anything is sent.
    pub(crate) fn check(&self) -> Result<()> {
        for device in [&self.server_device, &self.client_device] {
            ensure!(
                Path::new("/sys/class/infiniband").join(device).exists(),
                "there is no RDMA device {device}: add --lab, or name yours (see --help)"
            );
        }
        for ip in [self.server_ip, self.client_ip] {
            UdpSocket::bind((ip, 0))
                .with_context(|| format!("{ip} is not an address of this machine"))?;
        }
        Ok(())
    }
}
