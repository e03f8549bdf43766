//! `ucx_perftest` over shared memory, unless its environment says otherwise.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::context::RunContext;
use super::sample::Sample;
use crate::process::{Ready, free_port};

pub(super) fn configure(command: &mut Command, environment: &[(&str, &str)]) {
    command.env("UCX_TLS", "posix,self").envs(environment.iter().copied());
}

pub(super) fn run(
    file: &Path,
    arguments: &str,
    environment: &[(&str, &str)],
    count: u64,
    context: &RunContext<'_>,
) -> Result<Sample> {
    let (port, warm_up) = (free_port()?, count.div_ceil(10));
    let [server, mut client] = [(); 2].map(|()| {
        let mut command = Command::new(file);
        configure(&mut command, environment);
        command.args(["-p", &port.to_string()]);
        command
    });
    client.args(format!("127.0.0.1 {arguments} -n {count} -w {warm_up} -f -v").split_whitespace());
    let finished = context.runner.run(server, Ready::ListensOn(port), client)?;
    let figures = parse(&finished.client)
        .with_context(|| format!("ucx_perftest printed no result: {}", finished.client))?;
    Ok(Sample {
        messages_per_second: Some(figures.messages_per_second),
        median_one_way_ns: Some(figures.median_us * 1e3),
        mean_one_way_ns: Some(figures.mean_us * 1e3),
        ..Sample::new(&finished, warm_up + count)
    })
}

/// Asks the `ucx_info` that was installed with `file`.
pub(super) fn version(file: &Path) -> Option<String> {
    let output = Command::new(file.with_file_name("ucx_info")).arg("-v").output().ok()?;
    parse_version(&String::from_utf8_lossy(&output.stdout)).map(|number| format!("UCX {number}"))
}

/// In a latency test the times are already halves of a round trip.
#[derive(Debug, PartialEq)]
struct FinalLine {
    median_us: f64,
    mean_us: f64,
    messages_per_second: f64,
}

/// Reads the last line of figures. The columns are the same in every version; their names are not.
fn parse(output: &str) -> Option<FinalLine> {
    output.lines().rev().find_map(|line| {
        let fields: Result<Vec<f64>, _> =
            line.split(',').map(|field| field.trim().parse()).collect();
        match fields.ok()?[..] {
            [_, median_us, _, mean_us, _, _, _, messages_per_second] => {
                Some(FinalLine { median_us, mean_us, messages_per_second })
            }
            _ => None,
        }
    })
}

fn parse_version(output: &str) -> Option<&str> {
    let mut words = output.lines().next()?.split([' ', '=']);
    words.find(|word| word.starts_with(|first: char| first.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str =
        "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr\n";

    #[test]
    fn the_overall_figures_are_taken() {
        let output = format!("{HEADER}100000,0.115,0.119,0.117,520.01,522.14,8500560,8554741\n");
        let expected =
            FinalLine { median_us: 0.115, mean_us: 0.117, messages_per_second: 8554741.0 };
        assert_eq!(parse(&output), Some(expected));
    }

    #[test]
    fn a_header_alone_is_no_result() {
        assert_eq!(parse(HEADER), None);
    }

    #[test]
    fn both_styles_of_version_are_read() {
        assert_eq!(parse_version("# Library version: 1.22.0\n# Library path"), Some("1.22.0"));
        assert_eq!(parse_version("# UCT version=1.13.1 revision 0\n"), Some("1.13.1"));
    }
}
