//! The report of `check`, which both ends print.

use std::fmt;

use serde::{Deserialize, Serialize};
use verbstream::Addr;

use super::host::Host;
use super::steps::Step;

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Report {
    pub(super) address: String,
    pub(super) transport: Option<String>,
    pub(super) checks: Vec<Outcome>,
    pub(super) connecting: Option<Host>,
    pub(super) listening: Option<Host>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Outcome {
    #[serde(rename = "name")]
    pub(super) step: Step,
    #[serde(rename = "result")]
    pub(super) verdict: Verdict,
    /// What was done, or the cause and the remedy.
    pub(super) detail: String,
    /// Messages a second, bytes a second, or the seconds of the median round trip.
    pub(super) figure: Option<f64>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Verdict {
    Pass,
    Fail,
    Unsupported,
}

impl Report {
    pub(super) fn new(addr: &Addr) -> Self {
        Self {
            address: addr.to_string(),
            transport: None,
            checks: Vec::new(),
            connecting: None,
            listening: None,
        }
    }

    pub(super) fn failures(&self) -> usize {
        self.checks.iter().filter(|check| check.verdict == Verdict::Fail).count()
    }
}

/// Much of a report may be the peer's text, which must not steer the terminal.
fn line(f: &mut fmt::Formatter<'_>, text: fmt::Arguments<'_>) -> fmt::Result {
    writeln!(f, "{}", text.to_string().replace(char::is_control, "\u{fffd}"))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Outcome { step, verdict, detail, .. } in &self.checks {
            let verdict = match verdict {
                Verdict::Pass => "pass",
                Verdict::Fail => "FAIL",
                Verdict::Unsupported => "unsupported",
            };
            line(f, format_args!("{verdict:12}{:25}{detail}", step.title()))?;
        }
        for (end, host) in [("connecting", &self.connecting), ("listening", &self.listening)] {
            let Some(host) = host else { continue };
            writeln!(f)?;
            line(
                f,
                format_args!(
                    "The {end} end: verbstream {}, Linux {}, locked memory {}",
                    host.version, host.kernel, host.locked_memory
                ),
            )?;
            if let Some((device, abilities)) = host.device.as_ref().zip(host.abilities) {
                line(f, format_args!("  {device}: {abilities}"))?;
            }
            if host.device.is_some() && host.counters_that_rose.is_empty() {
                writeln!(f, "  no error counter rose")?;
            }
            for (counter, rise) in &host.counters_that_rose {
                line(f, format_args!("  {counter} rose by {rise}"))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_control_characters_are_not_printed() {
        let mut report = Report::new(&"tcp://127.0.0.1:1".parse().unwrap());
        let detail = "\x1b[2J\npass".to_owned();
        report.checks.push(Outcome {
            step: Step::Rate,
            verdict: Verdict::Fail,
            detail,
            figure: None,
        });
        assert_eq!(report.to_string().matches(char::is_control).count(), 1);
    }
}
