//! Tables that can go into the docs as they are.

use verbstream_workloads::statistics::Spread;

use super::units::{self, digits, figure};
use crate::catalog::{Bound, Metric, SUBJECT};
use crate::costs::{BATCH_SIZES, Costs};
use crate::placement;
use crate::problem::Problem;
use crate::results::{CaseResult, Comparison, Figures, RowResult, Verdict};

pub(super) fn row(result: &RowResult) -> String {
    let table = match &result.figures {
        Figures::Comparison(comparison) => match &comparison.axis {
            Some(axis) => sweep(axis, comparison),
            None => cases(comparison),
        },
        Figures::Costs(amounts) => costs(amounts),
    };
    let mut text =
        format!("### {}\n\n{table}\n{}\n{}\n", result.title, result.note, conditions(result));
    let mut problems = result.problems();
    problems.dedup();
    for (name, problem) in problems {
        text += &match problem {
            Problem::Missing(remedy) => format!("\n{} is missing: {remedy}.\n", label(name)),
            Problem::Failed(reason) => format!("\n{} failed: {reason}\n", label(name)),
        };
    }
    text
}

/// `None` if no row has a target.
pub(super) fn targets(results: &[RowResult]) -> Option<String> {
    let mut lines = Vec::new();
    for result in results {
        let Figures::Comparison(Comparison { metric, verdicts, .. }) = &result.figures else {
            continue;
        };
        for verdict in verdicts {
            let mut line = vec![result.title.clone(), target(verdict)];
            line.extend(match &verdict.reached {
                Some(reached) => [
                    figure(*metric, reached.ours),
                    figure(*metric, reached.theirs),
                    digits(reached.ratio),
                    format!("{} to {}", digits(reached.by_round.min), digits(reached.by_round.max)),
                    if reached.met { "met" } else { "**missed**" }.into(),
                ],
                None => ["", "", "", "", "not measured"].map(Into::into),
            });
            lines.push(line);
        }
    }
    let header = ["Work", "Target", "verbstream", "Peer", "Ratio", "By round", "Verdict"];
    (!lines.is_empty()).then(|| format!("### Targets\n\n{}", table(header.map(Into::into), lines)))
}

fn target(verdict: &Verdict) -> String {
    let (words, factor) = match verdict.bound {
        Bound::AtLeast(factor) => ("at least", factor),
        Bound::AtMost(factor) => ("at most", factor),
        Bound::Below(factor) => ("below", factor),
    };
    let factor = if factor == 1.0 { String::new() } else { format!("{factor} × ") };
    format!("{words} {factor}{}", label(&verdict.against))
}

fn cases(comparison: &Comparison) -> String {
    let Comparison { metric, cases, .. } = comparison;
    let ours = cases.iter().find(|case| case.name == SUBJECT).and_then(|case| case.spread);
    let line = |case: &CaseResult| {
        let Some(spread) = case.spread else {
            let missing = matches!(case.problem, Some(Problem::Missing(_)));
            return vec![label(&case.name), if missing { "missing" } else { "failed" }.into()];
        };
        vec![
            label(&case.name),
            figure(*metric, spread.median),
            units::range(*metric, spread),
            case.cpu_seconds_a_message().map(units::time).unwrap_or_default(),
            ours.map(|ours| digits(ours.median / spread.median)).unwrap_or_default(),
        ]
    };
    let header = ["", units::name(*metric), "Range", "CPU a message", "verbstream ÷ this"];
    let footprints: String = cases.iter().filter_map(footprint).collect();
    table(header.map(Into::into), cases.iter().map(line).collect())
        + &footprints
        + &quiet_client(cases).unwrap_or_default()
}

/// The p99 of the quiet client beside each server, which must be no worse beside ours.
fn quiet_client(cases: &[CaseResult]) -> Option<String> {
    let p99 = |case: &CaseResult| {
        Spread::of(case.runs.iter().filter_map(|run| Some(run.sample.quiet_p99_ns? / 1e9)))
    };
    let ours = p99(cases.iter().find(|case| case.name == SUBJECT)?)?;
    let line = |case: &CaseResult| {
        let spread = p99(case)?;
        let verdict = match ours.median <= spread.median {
            _ if case.name == SUBJECT => "",
            true => "met",
            false => "**missed**",
        };
        let range = units::range(Metric::MeanRoundTripSeconds, spread);
        Some(vec![label(&case.name), units::time(spread.median), range, verdict.into()])
    };
    let header = ["", "Quiet client's p99", "Range", "verbstream no worse"].map(Into::into);
    Some(format!("\n{}", table(header, cases.iter().filter_map(line).collect())))
}

fn footprint(case: &CaseResult) -> Option<String> {
    let footprints = || case.runs.iter().filter_map(|run| run.sample.server?.footprint);
    let each = Spread::of(footprints().map(|footprint| footprint.resident_a_peer as f64))?.median;
    let locked = footprints().map(|footprint| footprint.locked).max()? as f64;
    Some(format!(
        "\nEach peer adds {} KiB to the server's resident memory, and {} MiB is locked in all.\n",
        digits(each / 1024.0),
        digits(locked / (1024.0 * 1024.0))
    ))
}

fn sweep(axis: &str, comparison: &Comparison) -> String {
    let (metric, series) = (comparison.metric, comparison.series());
    let cell = |name, step| match comparison.point(name, step) {
        Some(spread) => {
            format!("{} ({})", figure(metric, spread.median), units::range(metric, spread))
        }
        None => "failed".into(),
    };
    let line = |step: u32| {
        [step.to_string()].into_iter().chain(series.iter().map(|name| cell(name, step))).collect()
    };
    let header = [axis].into_iter().chain(series.iter().copied()).map(Into::into);
    table(header, comparison.steps().into_iter().map(line).collect())
}

fn costs(costs: &Costs) -> String {
    let header =
        [String::new()].into_iter().chain(BATCH_SIZES.map(|size| format!("Batch of {size}")));
    let lines = costs.lines.iter().map(|(name, amounts)| {
        [name.clone()].into_iter().chain(amounts.iter().copied().map(digits)).collect()
    });
    table(header, lines.collect())
}

fn conditions(result: &RowResult) -> String {
    let machine = &result.machine;
    let client: Vec<_> = machine.cores.client.iter().map(usize::to_string).collect();
    let mut parts = vec![
        format!("{}{}", if machine.in_lab { "Soft-RoCE lab on " } else { "" }, machine.processor),
        format!("Linux {}", machine.kernel),
        format!("server on core {}, client on {}", machine.cores.server, client.join(", ")),
    ];
    if let Figures::Comparison(Comparison { cases, cache_line_ns, .. }) = &result.figures {
        parts.extend(cases.iter().filter_map(|case| case.version.clone()));
        parts.dedup();
        let runs = cases.iter().map(|case| case.runs.len()).max();
        parts.extend(runs.map(|runs| format!("medians of {runs}")));
        if let Some(Spread { min, max, .. }) = Spread::of(cache_line_ns.iter().flatten().copied()) {
            parts.push(format!("a cache line took {min:.0} to {max:.0} ns"));
        }
        let unsteady = cache_line_ns.iter().filter(|probes| !placement::steady(probes)).count();
        if unsteady > 0 {
            parts.push(format!("**the cores moved during {unsteady} of the rounds**"));
        }
    }
    parts.join("; ") + "."
}

/// Names of types and programs are set as code, which also keeps `<` from starting a tag.
fn label(name: &str) -> String {
    if name.contains(['<', ':', '_']) { format!("`{name}`") } else { name.into() }
}

/// Padded, so that it reads in a terminal too. Short lines end in empty cells.
fn table(header: impl IntoIterator<Item = String>, lines: Vec<Vec<String>>) -> String {
    let mut lines: Vec<Vec<String>> =
        [header.into_iter().collect()].into_iter().chain(lines).collect();
    let width = |column: usize| {
        lines
            .iter()
            .filter_map(|line| line.get(column))
            .map(|cell| cell.chars().count())
            .fold(3, usize::max)
    };
    let widths: Vec<usize> = (0..lines[0].len()).map(width).collect();
    lines.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
    let mut text = String::new();
    for line in lines {
        for (column, width) in widths.iter().enumerate() {
            text += &format!("| {:width$} ", line.get(column).map_or("", String::as_str));
        }
        text += "|\n";
    }
    text
}
