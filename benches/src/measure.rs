//! Runs the cases of a row, one run of each in turn.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use verbstream_workloads::statistics::Spread;

use crate::catalog::{Case, Metric, Row, RowKind, SUBJECT, Timed, Transport};
use crate::machine::{Cores, Machine};
use crate::options::Options;
use crate::peers::{self, RunContext, Sample};
use crate::problem::Problem;
use crate::process::PairRunner;
use crate::results::{CaseResult, Comparison, Figures, RowResult, Run, Verdict};
use crate::{costs, placement};

/// An end that is preempted finds its message without sleeping; a few such do not move a median.
const LEAST_SLEEPS_A_MESSAGE: f64 = 0.95;

/// The messages of the run that finds what a case's start and exit cost.
const IDLE_RUN: u64 = 192;

pub(crate) fn row(row: &Row, options: &Options) -> Result<RowResult> {
    eprintln!("Measuring {}", row.name);
    let cores = Cores::choose(&options.cpus)?;
    let machine = Machine::describe(cores.clone(), options.inside_lab)?;
    let runner = PairRunner { cores, timeout: Duration::from_secs(options.timeout) };
    let context = RunContext { options, runner, transport: row.transport };
    let figures = match row.kind {
        RowKind::Timed(ref timed) => Figures::Comparison(compare(timed, &context)?),
        RowKind::Costs { count, instructions } => {
            Figures::Costs(costs::measure(options.scaled(count), instructions, &context))
        }
    };
    let (name, title, note) = (row.name.into(), row.title.into(), row.note.into());
    Ok(RowResult { name, title, note, machine, figures })
}

/// A case, the file that runs it, and what it has given so far.
struct CaseUnderWay<'a> {
    case: &'a Case,
    file: PathBuf,
    result: CaseResult,
}

impl<'a> CaseUnderWay<'a> {
    fn new(case: &'a Case, options: &Options) -> Self {
        let file = peers::locate(&case.program, options);
        let result = CaseResult {
            name: case.name.into(),
            at: case.at,
            command: case.command(options.scaled(case.count)),
            version: file.as_ref().ok().and_then(|file| peers::version(&case.program, file)),
            problem: file.clone().err().map(Problem::Missing),
            ..CaseResult::default()
        };
        Self { case, file: file.unwrap_or_default(), result }
    }

    /// Runs `attempt`, unless an earlier one failed.
    fn try_to<T>(&mut self, attempt: impl FnOnce(&Self) -> Result<T>) -> Option<T> {
        if self.result.problem.is_some() {
            return None;
        }
        let outcome = attempt(self);
        self.result.problem =
            outcome.as_ref().err().map(|error| Problem::Failed(format!("{error:#}")));
        outcome.ok()
    }

    fn run(&self, count: u64, context: &RunContext<'_>) -> Result<Sample> {
        peers::run(self.case, count, &self.file, context)
    }
}

fn compare(timed: &Timed, context: &RunContext<'_>) -> Result<Comparison> {
    let options = context.options;
    let chosen = timed.cases.iter().filter(|case| options.selects(case.name));
    let mut entries: Vec<_> = chosen.map(|case| CaseUnderWay::new(case, options)).collect();
    let is_sweep = timed.axis.is_some();
    // A UDP receiver times itself.
    if !is_sweep && context.transport != Transport::Udp {
        for entry in &mut entries {
            if options.inside_lab {
                // The first start of a program there pays for reading it from the host.
                entry.try_to(|entry| entry.run(IDLE_RUN, context));
            }
            entry.result.idle_run = entry.try_to(|entry| entry.run(IDLE_RUN, context));
        }
    }

    let runs = options.runs.unwrap_or(timed.runs);
    // A sweep's round is too long to repeat for one move.
    let mut restarts_left = if is_sweep { 0 } else { runs };
    let mut cache_line_ns = Vec::new();
    while cache_line_ns.len() < runs as usize {
        match round(&mut entries, timed, context, restarts_left > 0)? {
            Some(probes) => cache_line_ns.push(probes),
            None => restarts_left -= 1,
        }
    }

    let mut cases: Vec<_> = entries.into_iter().map(|entry| entry.result).collect();
    for case in cases.iter_mut().filter(|case| case.problem.is_none()) {
        case.spread = Spread::of(case.runs.iter().map(|run| run.value));
    }
    let verdicts =
        timed.targets.iter().map(|target| Verdict::of(target, timed.metric, &cases)).collect();
    let axis = timed.axis.map(Into::into);
    Ok(Comparison { metric: timed.metric, axis, cases, verdicts, cache_line_ns })
}

/// Runs each case once, and returns the probes made before, between and after. If the cores move
/// and it `may_restart`, it keeps nothing, whatever the figures were.
fn round(
    entries: &mut [CaseUnderWay<'_>],
    timed: &Timed,
    context: &RunContext<'_>,
    may_restart: bool,
) -> Result<Option<Vec<f64>>> {
    let probe =
        || (context.transport == Transport::Shm).then(|| placement::probe(context)).transpose();
    let mut probes = Vec::from_iter(probe()?);
    let mut runs = Vec::new();
    for entry in entries.iter_mut() {
        runs.push(entry.try_to(|entry| {
            let sample = entry.run(context.options.scaled(entry.case.count), context)?;
            accept(sample, entry.case, timed)
        }));
        probes.extend(probe()?);
        if may_restart && !placement::steady(&probes) {
            return Ok(None);
        }
    }
    for (entry, run) in entries.iter_mut().zip(runs) {
        entry.result.runs.extend(run);
    }
    Ok(Some(probes))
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
            sample.messages_per_second.map(|rate| rate * f64::from(case.at.unwrap_or(size)))
        }
        Metric::MedianOneWaySeconds => sample.median_one_way_ns.map(|time| time / 1e9),
        Metric::MeanRoundTripSeconds => sample.mean_one_way_ns.map(|time| 2.0 * time / 1e9),
        Metric::ReceiverCpuSeconds => sample.receiver_cpu_seconds_a_message,
    };
    let value = value.filter(|value| value.is_normal()).context("the run gave no figure")?;
    Ok(Run { value, sample })
}
