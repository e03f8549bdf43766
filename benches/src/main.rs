//! Measures verbstream and its peers in turn, as separate processes on the same cores.
//! `docs/internals/benchmarks.md` gives the method.

mod catalog;
mod costs;
mod lab;
mod links;
mod machine;
mod measure;
mod options;
mod peers;
mod placement;
mod problem;
mod process;
mod report;
mod results;
mod worker;

use std::fs;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};

use crate::catalog::{Row, Transport};
use crate::options::Options;
use crate::results::RowResult;
use crate::worker::Worker;

/// Measures verbstream and its peers in turn, as separate processes on the same cores.
#[derive(Parser)]
#[command(name = "verbstream-bench", args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
    /// Rows to measure; `shm`, `udp` and `rdma` stand for all of theirs [default: shm, and rdma with --lab]
    rows: Vec<String>,
    #[command(flatten)]
    options: Options,
}

#[derive(Subcommand)]
enum Action {
    /// Lists the rows, and what each of their cases runs
    List,
    /// Makes the tables and plots of these rows again, from their JSON in a folder
    Report { folder: std::path::PathBuf, rows: Vec<String> },
    /// Runs one pair of workers, or with --role one end, and prints what it measured
    Worker(Box<Worker>),
}

#[global_allocator]
static ALLOCATOR: verbstream_workloads::Counting = verbstream_workloads::Counting;

fn main() -> Result<()> {
    let Arguments { action, rows, options } = Arguments::parse();
    match action {
        Some(Action::List) => catalog::rows().iter().for_each(|row| println!("{row}")),
        Some(Action::Report { folder, rows }) => {
            for row in rows {
                report::row(&RowResult::load(&folder, &row)?, &folder)?;
            }
        }
        Some(Action::Worker(worker)) => worker.run()?,
        None => benchmark(&catalog::select(&rows, options.lab)?, &options)?,
    }
    Ok(())
}

fn benchmark(rows: &[Row], options: &Options) -> Result<()> {
    ensure!(!cfg!(debug_assertions), "a debug build would mislead: run cargo with --release");
    let out = options.out()?;
    fs::create_dir_all(&out)?;
    let (in_lab, here): (Vec<_>, Vec<_>) =
        rows.iter().partition(|row| options.lab && row.transport == Transport::Rdma);
    if here.iter().any(|row| row.transport == Transport::Rdma) {
        options.rdma.check()?;
    }

    let mut results = Vec::new();
    for row in here {
        let result = measure::row(row, options)?;
        result.save(&out)?;
        report::row(&result, &out)?;
        results.push(result);
    }
    if !in_lab.is_empty() {
        lab::measure(&in_lab, options)?;
        for row in in_lab {
            results.push(RowResult::load(&out, row.name)?);
        }
    }
    if !options.inside_lab {
        report::summary(&results, &out)?;
        eprintln!("The tables, plots and JSON are in {}", out.display());
        ensure!(!results.iter().any(RowResult::failed), "some runs failed; the tables say why");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::{Program, RowKind};

    #[test]
    fn every_listed_worker_command_parses() {
        for row in catalog::rows() {
            let RowKind::Timed(timed) = row.kind else { continue };
            for case in timed.cases.iter().filter(|case| matches!(case.program, Program::Worker(_)))
            {
                let command = case.command(case.count);
                assert!(Arguments::try_parse_from(command.split(' ')).is_ok(), "{command}");
            }
        }
    }
}
