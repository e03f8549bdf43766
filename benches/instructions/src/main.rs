//! Counts the user-space instructions of both ends for each message, with callgrind.
//!
//! With no arguments it counts every work of `counts.txt`, and fails if one has risen by more than
//! 5%. `--save` writes the counts to that file. `WORK ROUNDS` runs one work, to profile it.

mod work;

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

const COUNTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/counts.txt");
/// A count is the difference between runs of these rounds, which leaves out starting and warming up.
const ROUNDS: [usize; 2] = [20, 60];
const TOLERANCE: f64 = 1.05;

fn main() -> Result<()> {
    let arguments = Vec::from_iter(env::args().skip(1));
    match &Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        [] => count_all(false),
        ["--save"] => count_all(true),
        [name, rounds] => {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(work::run(name, rounds.parse()?))
        }
        _ => bail!("give no arguments, `--save`, or a work and its rounds"),
    }
}

fn count_all(save: bool) -> Result<()> {
    ensure!(!cfg!(debug_assertions), "the counts are those of an optimised build; add `--release`");
    let (mut table, mut risen) = (String::new(), Vec::new());
    for line in fs::read_to_string(COUNTS)?.lines() {
        let (name, recorded) = line.split_once(' ').context("a line is not `WORK COUNT`")?;
        let [short, long] = ROUNDS.map(|rounds| instructions(name, rounds));
        let count = (long? - short?) / ((ROUNDS[1] - ROUNDS[0]) * work::ROUND) as f64;
        let recorded: f64 = recorded.trim().parse()?;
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

fn instructions(name: &str, rounds: usize) -> Result<f64> {
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--callgrind-out-file=/dev/null"])
        .arg(env::current_exe()?)
        .args([name, &rounds.to_string()])
        .output()
        .context("cannot run valgrind; install it")?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{name} failed:\n{log}");
    let total = log.lines().find_map(|line| line.split_once("Collected : "));
    Ok(total.context("callgrind gave no total")?.1.trim().parse()?)
}
