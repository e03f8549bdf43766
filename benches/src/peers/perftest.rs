//! The verbs peers: perftest's bandwidth programs and rdma-core's `ibv_rc_pingpong`.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::context::RunContext;
use super::sample::Sample;
use crate::process::{PairOutput, Ready, free_port};

pub(super) fn bandwidth(
    file: &Path,
    arguments: &str,
    count: u64,
    context: &RunContext<'_>,
) -> Result<Sample> {
    // -F accepts a varying clock rate; -N saves the search for a peak, which costs CPU time.
    let arguments = format!("{arguments} -n {count} -F -N -x {}", context.options.rdma.gid_index);
    let finished = run(file, &arguments, context)?;
    let rate = parse_rate(&finished.client)
        .with_context(|| format!("{} printed no result: {}", file.display(), finished.client))?;
    Ok(Sample { messages_per_second: Some(rate), ..Sample::new(&finished, count) })
}

pub(super) fn ping_pong(
    file: &Path,
    arguments: &str,
    count: u64,
    context: &RunContext<'_>,
) -> Result<Sample> {
    let arguments = format!("{arguments} -n {count} -g {}", context.options.rdma.gid_index);
    let finished = run(file, &arguments, context)?;
    let round_trip_us = parse_round_trip(&finished.client)
        .with_context(|| format!("ibv_rc_pingpong printed no result: {}", finished.client))?;
    Ok(Sample { mean_one_way_ns: Some(round_trip_us * 1e3 / 2.0), ..Sample::new(&finished, count) })
}

fn run(file: &Path, arguments: &str, context: &RunContext<'_>) -> Result<PairOutput> {
    let (port, ends) = (free_port()?, &context.options.rdma);
    let [server, mut client] = [&ends.server_device, &ends.client_device].map(|device| {
        let mut command = Command::new(file);
        command.args(arguments.split_whitespace()).args(["-d", device, "-p", &port.to_string()]);
        command
    });
    // Only the exchange of queue pair numbers goes this way.
    client.arg("127.0.0.1");
    context.runner.run(server, Ready::ListensOn(port), client)
}

/// Messages a second, from the last column under the header that ends in `MsgRate[Mpps]`.
fn parse_rate(output: &str) -> Option<f64> {
    let (_, table) = output.split_once("MsgRate[Mpps]")?;
    table.lines().find_map(|line| {
        let fields: Result<Vec<f64>, _> = line.split_whitespace().map(str::parse).collect();
        match fields.ok()?[..] {
            [_, _, _, _, millions] if millions.is_normal() => Some(millions * 1e6),
            _ => None,
        }
    })
}

/// The mean round trip, in microseconds.
fn parse_round_trip(output: &str) -> Option<f64> {
    let line = output.lines().find_map(|line| line.strip_suffix(" usec/iter"))?;
    line.rsplit(' ').next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str =
        " #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   MsgRate[Mpps]\n";

    #[test]
    fn the_rate_is_found_after_a_warning() {
        let output = format!(
            "{HEADER}Conflicting CPU frequency values detected: 2445.0 != 2600.0\n \
             64         8000             0.00               0.95   \t\t   0.015625\n-------\n"
        );
        assert_eq!(parse_rate(&output), Some(15_625.0));
    }

    #[test]
    fn a_failed_run_has_no_rate() {
        assert_eq!(parse_rate(&format!("{HEADER} Completion with error at client\n")), None);
        assert_eq!(parse_rate(&format!("{HEADER} 65536 200 0.00 0.00 0.000000\n")), None);
    }

    #[test]
    fn the_round_trip_is_read() {
        let output = "64000 bytes in 0.48 seconds = 1.07 Mbit/sec\n\
                      500 iters in 0.48 seconds = 957.25 usec/iter\n";
        assert_eq!(parse_round_trip(output), Some(957.25));
        assert_eq!(parse_round_trip("Couldn't connect to 127.0.0.1:18515\n"), None);
    }
}
