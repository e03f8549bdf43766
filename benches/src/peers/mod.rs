//! Starts each program that is measured, and reads its figures.

mod perftest;
mod ucx;
mod udp;
pub(crate) mod workers;

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use verbstream_workloads::Outcome;

use crate::catalog::{Case, Program, Transport};
use crate::options::{Options, project_root};
use crate::process::{Finished, Stage, find};

/// One run of one case. A program gives only the figures that it measures.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Sample {
    pub(crate) messages_per_second: Option<f64>,
    pub(crate) median_one_way_ns: Option<f64>,
    pub(crate) mean_one_way_ns: Option<f64>,
    pub(crate) receiver_cpu_seconds_a_message: Option<f64>,
    /// All that were sent, the warm-up among them, since the CPU time covers it.
    pub(crate) messages: u64,
    pub(crate) cpu_seconds: f64,
    pub(crate) wall_seconds: f64,
    /// The reports of our own workers.
    pub(crate) server: Option<Outcome>,
    pub(crate) client: Option<Outcome>,
}

impl Sample {
    fn new(finished: &Finished, messages: u64) -> Self {
        let (cpu_seconds, wall_seconds) = (finished.cpu.as_secs_f64(), finished.wall.as_secs_f64());
        Self { messages, cpu_seconds, wall_seconds, ..Self::default() }
    }
}

/// Everything that a run needs besides its case.
pub(crate) struct Setting<'a> {
    pub(crate) options: &'a Options,
    pub(crate) stage: Stage,
    pub(crate) transport: Transport,
}

/// The file to run, or how to get it.
pub(crate) fn locate(program: &Program, options: &Options) -> Result<PathBuf, String> {
    let (file, remedy) = match program {
        Program::Worker(_) => return std::env::current_exe().map_err(|error| error.to_string()),
        Program::Iceoryx2(_) => (
            options.iceoryx2_peer.clone().unwrap_or_else(|| {
                project_root().join("benches/peers/iceoryx2/target/release/iceoryx2-peer")
            }),
            "`cargo build --release --manifest-path benches/peers/iceoryx2/Cargo.toml`",
        ),
        Program::AsyncRdma(_) => (
            options.async_rdma_peer.clone().unwrap_or_else(|| {
                project_root()
                    .join("crates/verbstream-async-rdma/target/release/examples/async-rdma-peer")
            }),
            "`cargo build --release --examples --manifest-path \
             crates/verbstream-async-rdma/Cargo.toml`",
        ),
        Program::Ucx { .. } => (
            options.ucx_perftest.clone(),
            "install `ucx` from conda-forge or `ucx-utils` from Debian, or give `--ucx-perftest`",
        ),
        Program::Bandwidth(name, _) => (name.into(), "`apt-get install perftest`"),
        Program::RcPingPong(_) => ("ibv_rc_pingpong".into(), "`apt-get install ibverbs-utils`"),
        Program::Spead2(_) => {
            let python = find(&options.spead2_python);
            let remedy = "`pip install spead2`, and give that Python as `--spead2-python`";
            return python.filter(|file| udp::spead2_version(file).is_some()).ok_or(remedy.into());
        }
    };
    find(&file).ok_or_else(|| remedy.into())
}

/// The version of a peer that comes from the system, where it differs from machine to machine.
pub(crate) fn version(program: &Program, file: &Path) -> Option<String> {
    match program {
        Program::Ucx { .. } => ucx::version(file),
        Program::Spead2(_) => udp::spead2_version(file),
        _ => None,
    }
}

pub(crate) fn run(case: &Case, count: u64, file: &Path, setting: &Setting<'_>) -> Result<Sample> {
    match &case.program {
        Program::Worker(arguments) if setting.transport == Transport::Udp => {
            udp::run(None, arguments, count, setting)
        }
        Program::Spead2(arguments) => udp::run(Some(file), arguments, count, setting),
        Program::Worker(arguments) => {
            workers::run(workers::own(arguments, count, setting)?, setting)
        }
        Program::Iceoryx2(arguments) => {
            workers::run(workers::commands(file, arguments, count, setting), setting)
        }
        Program::AsyncRdma(arguments) => {
            workers::run(workers::on_devices(file, arguments, count, setting), setting)
        }
        Program::Ucx { arguments, environment } => {
            ucx::run(file, arguments, environment, count, setting)
        }
        Program::Bandwidth(_, arguments) => perftest::bandwidth(file, arguments, count, setting),
        Program::RcPingPong(arguments) => perftest::ping_pong(file, arguments, count, setting),
    }
}
