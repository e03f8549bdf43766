//! The UDP cases: a receiver, ours or spead2's, and the one sender, which reports for both.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::context::RunContext;
use super::sample::Sample;
use super::workers;
use crate::links::udp::socket_buffer;
use crate::options::project_root;
use crate::process::Ready;

/// The version of spead2 that `python` imports.
pub(super) fn spead2_version(python: &Path) -> Option<String> {
    let script = "import spead2; print('spead2', spead2.__version__)";
    let output = Command::new(python).args(["-c", script]).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
}

fn spead2_receiver() -> PathBuf {
    project_root().join("benches/peers/spead2/receiver.py")
}

/// With `python`, spead2 takes the place of the server that `arguments` name.
pub(super) fn run(
    python: Option<&Path>,
    arguments: &str,
    count: u64,
    context: &RunContext<'_>,
) -> Result<Sample> {
    let [mut server, client] = workers::own(arguments, count, context)?;
    if let Some(python) = python {
        server = Command::new(python);
        server.arg(spead2_receiver()).arg(socket_buffer()?.to_string());
    }
    let finished = context.runner.run(server, Ready::Announces, client)?;
    let client = workers::parse(&finished.client)?;
    let packets = client.messages as f64;
    Ok(Sample {
        messages_per_second: Some(packets / client.seconds),
        receiver_cpu_seconds_a_message: client.receiver_cpu_seconds.map(|cpu| cpu / packets),
        server: workers::parse(&finished.server).ok(),
        client: Some(client),
        ..Sample::new(&finished, client.messages)
    })
}
