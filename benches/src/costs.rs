//! What one message costs, in counts that carry over from one machine to another.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use verbstream_workloads::{Counters, Role};

use crate::peers::{RunContext, workers};
use crate::problem::Problem;
use crate::process::find;

pub(crate) const BATCH_SIZES: [usize; 3] = [1, 16, 64];

#[derive(Debug, Default, Deserialize, Serialize)]
pub(crate) struct Costs {
    /// What is counted, and its amount for each message at each of the batch sizes.
    pub(crate) lines: Vec<(String, Vec<f64>)>,
    pub(crate) problems: Vec<(String, Problem)>,
}

impl Costs {
    fn record(&mut self, source: &str, measure: impl Fn(usize) -> Result<Vec<(String, f64)>>) {
        let columns: Result<Vec<_>> = BATCH_SIZES.into_iter().map(measure).collect();
        match columns {
            Ok(columns) => {
                for (line, (name, _)) in columns[0].iter().enumerate() {
                    let amounts = columns.iter().map(|column| column[line].1).collect();
                    self.lines.push((name.clone(), amounts));
                }
            }
            Err(error) => {
                self.problems.push((source.into(), Problem::Failed(format!("{error:#}"))))
            }
        }
    }

    fn is_installed(&mut self, tool: Tool) -> bool {
        let program = tool.program();
        let found = find(Path::new(program)).is_some();
        if !found {
            let remedy = format!("`apt-get install {program}`");
            self.problems.push((program.into(), Problem::Missing(remedy)));
        }
        found
    }
}

pub(crate) fn measure(count: u64, instructions: bool, context: &RunContext<'_>) -> Costs {
    let job = |batch| format!("rate --send-batch {batch} --receive-batch {batch}");
    let ends = [("sender", Role::Client), ("receiver", Role::Server)];
    let mut costs = Costs::default();
    costs.record("counters", |batch| counters(&job(batch), count, context));
    if costs.is_installed(Tool::Strace) {
        costs.record("strace", |batch| {
            let calls = Tool::Strace.count(ends.map(|end| end.1), &job(batch), count, context)?;
            let names = ends.map(|(end, _)| format!("System calls, {end}"));
            Ok(names.into_iter().zip(calls).collect())
        });
    }
    if instructions && costs.is_installed(Tool::Callgrind) {
        // One end at a time: it is then the slower by far, and spends nothing on waiting.
        let count = (count / 8).next_multiple_of(64);
        let runs = ends.map(|(end, role)| (end, role, ""));
        let harness = ("harness alone, both ends", Role::Server, "--link nothing");
        for (end, role, link) in runs.into_iter().chain([harness]) {
            costs.record("callgrind", |batch| {
                let arguments = format!("{} {link}", job(batch));
                let [amount] = Tool::Callgrind.count([role], &arguments, count, context)?;
                Ok(vec![(format!("Instructions, {end}"), amount)])
            });
        }
    }
    costs
}

/// The workers' own counts, from a run at full speed.
fn counters(arguments: &str, count: u64, context: &RunContext<'_>) -> Result<Vec<(String, f64)>> {
    let sample = workers::run(workers::own(arguments, count, context)?, context)?;
    let [sender, receiver]: [Counters; 2] =
        [sample.client, sample.server].map(|end| end.unwrap_or_default().counters);
    let totals = [
        ("Allocations, sender", sender.allocations),
        ("Allocations, receiver", receiver.allocations),
        ("Doorbells", sender.doorbells),
        ("Waits for room", sender.waits),
        ("Polls", receiver.polls),
        ("Arms", receiver.arms),
        ("Sleeps", receiver.sleeps),
    ];
    Ok(totals.map(|(name, total)| (name.into(), total as f64 / count as f64)).into())
}

/// A program that counts something over the whole life of a process.
#[derive(Clone, Copy)]
enum Tool {
    Strace,
    Callgrind,
}

impl Tool {
    fn program(self) -> &'static str {
        match self {
            Self::Strace => "strace",
            Self::Callgrind => "valgrind",
        }
    }

    /// The amount for each message on each of `ends`: the difference between a long run and a short
    /// one, which leaves out the start and the exit.
    fn count<const N: usize>(
        self,
        ends: [Role; N],
        arguments: &str,
        count: u64,
        context: &RunContext<'_>,
    ) -> Result<[f64; N]> {
        let (few, short) = self.totals(ends, arguments, count / 8, context)?;
        let (many, long) = self.totals(ends, arguments, count, context)?;
        Ok(std::array::from_fn(|end| {
            long[end].saturating_sub(short[end]) as f64 / (many - few) as f64
        }))
    }

    /// The messages of one run, and the tool's total for each of `ends`.
    fn totals<const N: usize>(
        self,
        ends: [Role; N],
        arguments: &str,
        count: u64,
        context: &RunContext<'_>,
    ) -> Result<(u64, [u64; N])> {
        let [mut server, mut client] = workers::own(arguments, count, context)?;
        let mut reports = Vec::new();
        for end in ends {
            let report = NamedTempFile::new()?;
            let worker = if end == Role::Server { &mut server } else { &mut client };
            *worker = self.around(worker, report.path());
            reports.push(report);
        }
        let messages = workers::run([server, client], context)?.messages;
        let mut totals = [0; N];
        for (total, report) in totals.iter_mut().zip(reports) {
            let report = fs::read_to_string(report.path())?;
            *total =
                self.parse(&report).with_context(|| format!("{} gave no total", self.program()))?;
        }
        Ok((messages, totals))
    }

    fn around(self, worker: &Command, report: &Path) -> Command {
        let mut command = Command::new(self.program());
        match self {
            Self::Strace => command.args(["-f", "-c", "-U", "calls,name", "-o"]).arg(report),
            Self::Callgrind => command
                .args(["--tool=callgrind", "--quiet"])
                .arg(format!("--callgrind-out-file={}", report.display())),
        };
        command.arg(worker.get_program()).args(worker.get_args());
        command
    }

    fn parse(self, report: &str) -> Option<u64> {
        let total = report.lines().find_map(|line| match self {
            Self::Strace => line.strip_suffix(" total"),
            Self::Callgrind => line.strip_prefix("totals:"),
        });
        total?.trim().parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_total_of_strace_is_read() {
        let report = "    calls syscall\n--------- -------\n       12 write\n        7 epoll_wait\n\
                      --------- -------\n       19 total\n";
        assert_eq!(Tool::Strace.parse(report), Some(19));
    }

    #[test]
    fn the_total_of_callgrind_is_read() {
        let report = "events: Ir\nsummary: 4210\n\nfn=(1) main\n0 12\n\ntotals: 4207\n";
        assert_eq!(Tool::Callgrind.parse(report), Some(4207));
    }

    #[test]
    fn an_empty_report_has_no_total() {
        assert_eq!([Tool::Strace, Tool::Callgrind].map(|tool| tool.parse("")), [None, None]);
    }
}
