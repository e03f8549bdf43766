//! Starts each program that is measured, and reads its figures.

mod context;
mod perftest;
mod sample;
mod ucx;
mod udp;
pub(crate) mod workers;

use std::path::{Path, PathBuf};

use anyhow::Result;

pub(crate) use context::RunContext;
pub(crate) use sample::Sample;

use crate::catalog::{Case, Program, Transport};
use crate::links::zmq;
use crate::options::{Options, project_root};
use crate::process::find;

/// The file to run, or how to get it.
pub(crate) fn locate(program: &Program, options: &Options) -> Result<PathBuf, String> {
    let (file, remedy) = match program {
        Program::Worker(_) => return std::env::current_exe().map_err(|error| error.to_string()),
        Program::Zmq(_) if !zmq::is_installed() => return Err("`apt-get install libzmq5`".into()),
        Program::Zmq(_) => return std::env::current_exe().map_err(|error| error.to_string()),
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
        Program::UcxPeer { .. } => (
            project_root().join("target/ucx-peer"),
            "`benches/peers/ucx/build PREFIX`, with the folder that UCX is installed in",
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

pub(crate) fn run(
    case: &Case,
    count: u64,
    file: &Path,
    context: &RunContext<'_>,
) -> Result<Sample> {
    match &case.program {
        Program::Worker(arguments) if context.transport == Transport::Udp => {
            udp::run(None, arguments, count, context)
        }
        Program::Spead2(arguments) => udp::run(Some(file), arguments, count, context),
        Program::Worker(arguments) => {
            workers::run(workers::own(arguments, count, context)?, context)
        }
        Program::Zmq(arguments) => workers::run(workers::own(arguments, count, context)?, context),
        Program::Iceoryx2(arguments) => {
            workers::run(workers::commands(file, arguments, count, context), context)
        }
        Program::AsyncRdma(arguments) => {
            workers::run(workers::on_devices(file, arguments, count, context), context)
        }
        Program::Ucx { arguments, environment } => {
            ucx::run(file, arguments, environment, count, context)
        }
        Program::UcxPeer { arguments, environment } => {
            let mut pair = workers::commands(file, arguments, count, context);
            pair.iter_mut().for_each(|command| ucx::configure(command, environment));
            workers::run(pair, context)
        }
        Program::Bandwidth(_, arguments) => perftest::bandwidth(file, arguments, count, context),
        Program::RcPingPong(arguments) => perftest::ping_pong(file, arguments, count, context),
    }
}
