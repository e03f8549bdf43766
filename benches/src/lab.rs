//! Runs this binary again inside the Soft-RoCE lab.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::catalog::Row;
use crate::options::{Options, project_root};

/// Measures `rows` in one boot. Their results appear in the output folder.
pub(crate) fn measure(rows: &[&Row], options: &Options) -> Result<()> {
    let (lab, out) = (project_root().join("lab/soft-roce"), options.out()?);
    let mut command = Command::new(&lab);
    command.env("LAB_OUT", &out).arg(std::env::current_exe()?).arg("--inside-lab");
    command.args(rows.iter().map(|row| row.name)).arg("--out").arg(&out);
    command.arg(format!("--scale={}", options.scale)).arg(format!("--timeout={}", options.timeout));
    command.args(options.runs.map(|runs| format!("--runs={runs}")));
    command.args(options.only.iter().map(|part| format!("--only={part}")));
    if let Some(peer) = &options.async_rdma_peer {
        command.arg("--async-rdma-peer").arg(peer);
    }
    let status = command.status().with_context(|| format!("cannot start {}", lab.display()))?;
    ensure!(status.success(), "the lab ended with {status}");
    Ok(())
}
