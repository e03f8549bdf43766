//! Runs the cases of a row, one run of each in turn.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use verbstream_workloads::statistics::Spread;

use crate::catalog::{Case, Kind, Metric, Row, SUBJECT, Timed};
use crate::costs;
use crate::machine::{Cores, Machine};
use crate::options::Options;
use crate::peers::{self, Sample, Setting};
use crate::process::Stage;
use crate::results::{CaseResult, Comparison, Figures, Problem, RowResult, Run, Verdict};

/// An end that is preempted finds its message without sleeping; a few such do not move a median.
const LEAST_SLEEPS_A_MESSAGE: f64 = 0.95;

pub(crate) fn row(row: &Row, options: &Options) -> Result<RowResult> {
    eprintln!("Measuring {}", row.name);
    let cores = Cores::choose(&options.cpus)?;
    let machine = Machine::describe(cores.clone(), options.inside_lab)?;
    let stage = Stage { cores, timeout: Duration::from_secs(options.timeout) };
    let setting = Setting { options, stage, transport: row.transport };
    let figures = match row.kind {
        Kind::Timed(ref timed) => Figures::Comparison(compare(timed, &setting)),
        Kind::Costs { count, instructions } => {
            Figures::Costs(costs::measure(options.scaled(count), instructions, &setting))
        }
    };
    let (name, title, note) = (row.name.into(), row.title.into(), row.note.into());
    Ok(RowResult { name, title, note, machine, figures })
}

fn compare(timed: &Timed, setting: &Setting<'_>) -> Comparison {
    let options = setting.options;
    let mut entries: Vec<_> = (timed.cases.iter())
        .filter(|case| options.selects(case.name))
        .map(|case| {
            let file = peers::locate(&case.program, options);
            let result = CaseResult {
                name: case.name.into(),
                at: case.at,
                command: case.command(options.scaled(case.count)),
                version: file.as_ref().ok().and_then(|file| peers::version(&case.program, file)),
                problem: file.clone().err().map(Problem::Missing),
                ..CaseResult::default()
            };
            (case, file.unwrap_or_default(), result)
        })
        .collect();

    // In rounds, so that a change in the machine's mood reaches every case alike.
    for _ in 0..options.runs.unwrap_or(timed.runs) {
        for (case, file, result) in entries.iter_mut().filter(|entry| entry.2.problem.is_none()) {
            match peers::run(case, file, setting).and_then(|sample| accept(sample, case, timed)) {
                Ok(run) => result.runs.push(run),
                Err(error) => result.problem = Some(Problem::Failed(format!("{error:#}"))),
            }
        }
    }

    let mut cases: Vec<_> = entries.into_iter().map(|(_, _, result)| result).collect();
    for case in cases.iter_mut().filter(|case| case.problem.is_none()) {
        case.spread = Spread::of(case.runs.iter().map(|run| run.value));
    }
    let verdicts =
        timed.targets.iter().map(|target| Verdict::of(target, timed.metric, &cases)).collect();
    Comparison { metric: timed.metric, axis: timed.axis.map(Into::into), cases, verdicts }
}

fn accept(sample: Sample, case: &Case, timed: &Timed) -> Result<Run> {
    if timed.from_sleep && case.name == SUBJECT {
        for end in [sample.server, sample.client].iter().flatten() {
            let (sleeps, messages) = (end.counters.sleeps, end.messages);
            let slept = sleeps as f64 >= messages as f64 * LEAST_SLEEPS_A_MESSAGE;
            ensure!(slept, "an end slept only {sleeps} times for {messages} messages");
        }
    }
    let value = match timed.metric {
        Metric::MessagesPerSecond => sample.messages_per_second,
        Metric::BytesPerSecond { size } => {
            sample.messages_per_second.map(|rate| rate * f64::from(size))
        }
        Metric::MedianOneWaySeconds => sample.median_one_way_ns.map(|time| time / 1e9),
        Metric::MeanRoundTripSeconds => sample.mean_one_way_ns.map(|time| 2.0 * time / 1e9),
    };
    let value = value.filter(|value| value.is_normal()).context("the run gave no figure")?;
    Ok(Run { value, sample })
}
