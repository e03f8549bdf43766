//! What was measured, in the shape of the JSON files, and the verdicts on it.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use verbstream_workloads::statistics::Spread;

use crate::catalog::{Bound, Metric, SUBJECT, Target};
use crate::costs::Costs;
use crate::machine::Machine;
use crate::peers::Sample;
use crate::problem::Problem;

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct RowResult {
    pub(crate) name: String,
    pub(crate) title: String,
    pub(crate) note: String,
    pub(crate) machine: Machine,
    pub(crate) figures: Figures,
}

impl RowResult {
    pub(crate) fn save(&self, folder: &Path) -> Result<()> {
        let file = folder.join(&self.name).with_extension("json");
        Ok(fs::write(file, serde_json::to_string_pretty(self)? + "\n")?)
    }

    pub(crate) fn load(folder: &Path, name: &str) -> Result<Self> {
        Ok(serde_json::from_slice(&fs::read(folder.join(name).with_extension("json"))?)?)
    }

    pub(crate) fn problems(&self) -> Vec<(&str, &Problem)> {
        match &self.figures {
            Figures::Comparison(comparison) => (comparison.cases.iter())
                .filter_map(|case| Some((case.name.as_str(), case.problem.as_ref()?)))
                .collect(),
            Figures::Costs(costs) => {
                costs.problems.iter().map(|(name, problem)| (name.as_str(), problem)).collect()
            }
        }
    }

    pub(crate) fn failed(&self) -> bool {
        self.problems().iter().any(|(_, problem)| matches!(problem, Problem::Failed(_)))
    }
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Figures {
    Comparison(Comparison),
    Costs(Costs),
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Comparison {
    pub(crate) metric: Metric,
    pub(crate) axis: Option<String>,
    pub(crate) cases: Vec<CaseResult>,
    pub(crate) verdicts: Vec<Verdict>,
    /// For each round, the probes of the cores' placement around its runs.
    pub(crate) cache_line_ns: Vec<Vec<f64>>,
}

impl Comparison {
    /// The names of the cases, once each: in a sweep, its lines.
    pub(crate) fn series(&self) -> Vec<&str> {
        let mut names = Vec::new();
        for case in &self.cases {
            if !names.contains(&case.name.as_str()) {
                names.push(case.name.as_str());
            }
        }
        names
    }

    /// Of a latency row, a sweep over the percentiles of the first two cases that report them.
    pub(crate) fn percentiles(&self) -> Option<Self> {
        let latencies = |case: &CaseResult| {
            Vec::from_iter(case.runs.iter().filter_map(|run| run.sample.client?.latency))
        };
        let mut cases = Vec::new();
        for case in self.cases.iter().filter(|case| !latencies(case).is_empty()).take(2) {
            for (index, at) in [500, 900, 990, 999].into_iter().enumerate() {
                let times = latencies(case)
                    .into_iter()
                    .map(|it| [it.median, it.p90, it.p99, it.p999][index] / 1e9);
                let (name, spread) = (case.name.clone(), Spread::of(times));
                cases.push(CaseResult { name, at: Some(at), spread, ..CaseResult::default() });
            }
        }
        let (metric, axis) =
            (Metric::MedianOneWaySeconds, Some("quantile, in thousandths".to_owned()));
        (!cases.is_empty()).then(|| Self {
            metric,
            axis,
            cases,
            verdicts: Vec::new(),
            cache_line_ns: Vec::new(),
        })
    }

    /// The values that a sweep takes.
    pub(crate) fn steps(&self) -> Vec<u32> {
        let mut steps: Vec<u32> = self.cases.iter().filter_map(|case| case.at).collect();
        steps.sort_unstable();
        steps.dedup();
        steps
    }

    pub(crate) fn point(&self, series: &str, step: u32) -> Option<Spread> {
        self.cases.iter().find(|case| case.name == series && case.at == Some(step))?.spread
    }
}

#[derive(Debug, Default, Deserialize, Serialize)]
pub(crate) struct CaseResult {
    pub(crate) name: String,
    pub(crate) at: Option<u32>,
    pub(crate) command: String,
    pub(crate) version: Option<String>,
    /// Absent if there was a problem, even after some good runs.
    pub(crate) spread: Option<Spread>,
    pub(crate) problem: Option<Problem>,
    /// A run of very few messages, which shows what the start and the exit cost.
    pub(crate) idle_run: Option<Sample>,
    pub(crate) runs: Vec<Run>,
}

impl CaseResult {
    /// The CPU seconds of both ends for each message, beyond those of the idle run. Over UDP, those
    /// of the receiver.
    pub(crate) fn cpu_seconds_a_message(&self) -> Option<f64> {
        let own = self.runs.iter().filter_map(|run| run.sample.receiver_cpu_seconds_a_message);
        if let Some(spread) = Spread::of(own) {
            return Some(spread.median);
        }
        let idle = self.idle_run.as_ref()?;
        let each = |Run { sample, .. }: &Run| {
            let messages = sample.messages.checked_sub(idle.messages).filter(|&more| more > 0)?;
            Some((sample.cpu_seconds - idle.cpu_seconds) / messages as f64)
        };
        Some(Spread::of(self.runs.iter().filter_map(each))?.median).filter(|&time| time > 0.0)
    }
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Run {
    /// In the unit of the row's metric.
    pub(crate) value: f64,
    pub(crate) sample: Sample,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Verdict {
    pub(crate) bound: Bound,
    pub(crate) against: String,
    /// Absent unless both sides were measured.
    pub(crate) reached: Option<Reached>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Reached {
    pub(crate) ours: f64,
    pub(crate) theirs: f64,
    /// Of the two medians above.
    pub(crate) ratio: f64,
    /// The ratios of the runs that were made side by side.
    pub(crate) by_round: Spread,
    pub(crate) met: bool,
}

impl Verdict {
    pub(crate) fn of(target: &Target, metric: Metric, cases: &[CaseResult]) -> Self {
        let measured = || cases.iter().filter_map(|case| Some((case, case.spread?.median)));
        let merit = |median: f64| if metric.higher_is_better() { median } else { -median };
        let subject = measured().find(|(case, _)| case.name == SUBJECT);
        let best = measured()
            .filter(|(case, _)| case.name.starts_with(target.against))
            .max_by(|a, b| merit(a.1).total_cmp(&merit(b.1)));
        let reached = subject.zip(best).and_then(|((subject, ours), (peer, theirs))| {
            let rounds = subject.runs.iter().zip(&peer.runs);
            let by_round = Spread::of(rounds.map(|(ours, theirs)| ours.value / theirs.value))?;
            let ratio = ours / theirs;
            Some(Reached { ours, theirs, ratio, by_round, met: target.bound.admits(ratio) })
        });
        let against = best.map_or(target.against, |(case, _)| &case.name).into();
        Self { bound: target.bound, against, reached }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn case(name: &str, values: &[f64]) -> CaseResult {
        CaseResult {
            name: name.into(),
            spread: Spread::of(values.iter().copied()),
            runs: values.iter().map(|&value| Run { value, sample: Sample::default() }).collect(),
            ..CaseResult::default()
        }
    }

    fn judge(bound: Bound, metric: Metric, cases: &[CaseResult]) -> Verdict {
        Verdict::of(&Target { bound, against: "UCX" }, metric, cases)
    }

    #[test]
    fn a_rate_is_judged_against_the_fastest_setting_of_the_peer() {
        let cases = [case(SUBJECT, &[30.0]), case("UCX", &[5.0]), case("UCX, tuned", &[10.0])];
        let verdict = judge(Bound::AtLeast(4.0), Metric::MessagesPerSecond, &cases);
        assert_eq!(verdict.against, "UCX, tuned");
        assert!(!verdict.reached.unwrap().met);
    }

    #[test]
    fn a_latency_is_judged_against_the_lowest_and_a_tie_is_not_below() {
        let cases = [case(SUBJECT, &[5.0]), case("UCX", &[5.0]), case("UCX, tuned", &[10.0])];
        let verdict = judge(Bound::Below(1.0), Metric::MedianOneWaySeconds, &cases);
        assert_eq!(verdict.against, "UCX");
        assert!(!verdict.reached.unwrap().met);
    }

    #[test]
    fn rounds_are_compared_pair_by_pair() {
        let cases = [case(SUBJECT, &[40.0, 10.0, 30.0]), case("UCX", &[10.0, 2.0, 5.0])];
        let reached =
            judge(Bound::AtLeast(6.0), Metric::MessagesPerSecond, &cases).reached.unwrap();
        assert_eq!((reached.ratio, reached.met), (6.0, true));
        assert_eq!(reached.by_round, Spread { median: 5.0, min: 4.0, max: 6.0 });
    }

    #[test]
    fn a_missing_peer_gives_no_verdict() {
        let cases = [case(SUBJECT, &[30.0]), case("UCX", &[])];
        assert!(judge(Bound::AtLeast(1.0), Metric::MessagesPerSecond, &cases).reached.is_none());
    }
}
