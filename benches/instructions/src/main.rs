//! Counts the user-space instructions of both ends for each message, with callgrind.
//!
//! With no arguments it counts every work of `counts.txt`, and fails if one has risen by more than
//! 5%. `--save` writes the counts to that file. `WORK` counts one, and `WORK ROUNDS` runs one, to
//! profile it.

mod work;

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

const COUNTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/counts.txt");
/// A count is the difference between runs of these rounds, which leaves out starting and warming up.
const ROUNDS: [usize; 2] = [20, 60];
/// The same over a link, where each message takes system calls.
const LINK_ROUNDS: [usize; 2] = [1, 3];
/// The libraries that drive a device, which a count leaves out.
const VERBS_LIBRARIES: [&str; 2] = ["libibverbs", "-rdmav"];
const TOLERANCE: f64 = 1.05;

fn main() -> Result<()> {
    let arguments = Vec::from_iter(env::args().skip(1));
    match &Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        [] => count_all(false),
        ["--save"] => count_all(true),
        [name] => count(name).map(|count| println!("{name} {count:.1}")),
        [name, rounds] => {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(work::run(name, rounds.parse()?))
        }
        _ => bail!("give no arguments, `--save`, a work, or a work and its rounds"),
    }
}

fn count_all(save: bool) -> Result<()> {
    let (mut table, mut risen) = (String::new(), Vec::new());
    for line in fs::read_to_string(COUNTS)?.lines() {
        let (name, recorded) = line.split_once(' ').context("a line is not `WORK COUNT`")?;
        let (count, recorded) = (count(name)?, recorded.trim().parse::<f64>()?);
        println!("{name:40}{count:6.1}, recorded {recorded:.1}");
        table += &format!("{name:40}{count:6.1}\n");
        risen.extend((count > recorded * TOLERANCE).then(|| name.to_owned()));
    }
    if save {
        return Ok(fs::write(COUNTS, table)?);
    }
    ensure!(risen.is_empty(), "these counts rose by more than 5%: {risen:?}");
    Ok(())
}

fn count(name: &str) -> Result<f64> {
    ensure!(!cfg!(debug_assertions), "the counts are those of an optimised build; add `--release`");
    let rounds =
        if name.contains("/reply/") || name.contains("/spans/") { LINK_ROUNDS } else { ROUNDS };
    let [short, long] = rounds.map(|rounds| instructions(name, rounds));
    Ok((long? - short?) / ((rounds[1] - rounds[0]) * work::ROUND) as f64)
}

fn instructions(name: &str, rounds: usize) -> Result<f64> {
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--callgrind-out-file=/dev/fd/1", "--compress-strings=no"])
        .args(name.contains("/feed/").then_some("--toggle-collect=*::publish_round"))
        .arg(env::current_exe()?)
        .args([name, &rounds.to_string()])
        .output()
        .context("cannot run valgrind; install it")?;
    ensure!(output.status.success(), "{name} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    let (mut total, mut is_counted, mut is_call) = (0, true, false);
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        if let Some(object) = line.strip_prefix("ob=") {
            is_counted = !VERBS_LIBRARIES.iter().any(|library| object.contains(library));
        }
        // The line after `calls=` repeats the cost of the function that is called.
        let is_cost =
            line.starts_with(|first: char| first.is_ascii_digit() || "+-*".contains(first));
        if is_cost && is_counted && !is_call {
            total += line.split(' ').nth(1).map_or(Ok(0), str::parse::<u64>)?;
        }
        is_call = line.starts_with("calls=");
    }
    ensure!(total > 0, "callgrind counted nothing");
    Ok(total as f64)
}
