//! Programs that run the shared workloads: this binary, and the iceoryx2 and async-rdma peers.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use verbstream_workloads::Outcome;

use super::context::RunContext;
use super::sample::Sample;
use crate::catalog::Transport;
use crate::process::Ready;

/// The server and the client, as workers of this binary.
pub(crate) fn own(arguments: &str, count: u64, context: &RunContext<'_>) -> Result<[Command; 2]> {
    Ok(commands(&std::env::current_exe()?, &format!("worker {arguments}"), count, context))
}

pub(super) fn commands(
    file: &Path,
    arguments: &str,
    count: u64,
    context: &RunContext<'_>,
) -> [Command; 2] {
    let RunContext { options, transport, .. } = context;
    let [mut server, mut client] = ["server", "client"].map(|role| {
        let mut command = Command::new(file);
        command.args(arguments.split_whitespace()).args(["--role", role]);
        command.args([format!("--count={count}"), format!("--timeout={}", options.timeout)]);
        command
    });
    let address = match transport {
        Transport::Shm => format!("shm://verbstream-bench-{}", std::process::id()),
        Transport::Tcp => "tcp://127.0.0.1:0".to_owned(),
        Transport::Udp => return [server, client],
        Transport::Rdma => {
            client.arg(format!("--client-ip={}", options.rdma.client_ip));
            format!("rdma://{}", SocketAddr::new(options.rdma.server_ip, 0))
        }
    };
    server.args(["--address", &address]);
    [server, client]
}

/// For a program that cannot find a device from its address.
pub(super) fn on_devices(
    file: &Path,
    arguments: &str,
    count: u64,
    context: &RunContext<'_>,
) -> [Command; 2] {
    let ends = &context.options.rdma;
    let mut pair = commands(file, arguments, count, context);
    for (command, device) in pair.iter_mut().zip([&ends.server_device, &ends.client_device]) {
        command.args([format!("--device={device}"), format!("--gid-index={}", ends.gid_index)]);
    }
    pair
}

pub(crate) fn run([server, client]: [Command; 2], context: &RunContext<'_>) -> Result<Sample> {
    let finished = context.runner.run(server, Ready::Announces, client)?;
    let (server, client) = (parse(&finished.server)?, parse(&finished.client)?);
    let latency = client.latency.or(server.latency);
    let timed = server.messages.max(client.messages);
    let clock = if client.quiet_client.is_some() || server.messages == 0 { client } else { server };
    Ok(Sample {
        messages_per_second: latency.is_none().then(|| clock.messages as f64 / clock.seconds),
        quiet_p99_ns: client.quiet_client.map(|latency| latency.p99),
        median_one_way_ns: latency.map(|latency| latency.median),
        mean_one_way_ns: latency.map(|latency| latency.mean),
        server: Some(server),
        client: Some(client),
        ..Sample::new(&finished, timed + timed.div_ceil(10))
    })
}

pub(super) fn parse(output: &str) -> Result<Outcome> {
    let outcome = output.lines().find_map(|line| serde_json::from_str(line).ok());
    outcome.with_context(|| format!("a worker printed no result: {output}"))
}
