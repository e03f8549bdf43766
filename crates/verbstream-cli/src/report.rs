//! Printing.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use serde::Serialize;
use verbstream::RecvQueue;

use crate::stdio::Blocking;

#[derive(Args, Clone, Copy, Debug)]
pub(crate) struct Format {
    /// Print the report as one line of JSON
    #[arg(long)]
    json: bool,
}

impl Format {
    pub(crate) fn print(self, report: &(impl Display + Serialize)) -> Result<()> {
        self.write(Blocking(io::stdout()), report)
    }

    pub(crate) fn write(
        self,
        mut to: impl Write,
        report: &(impl Display + Serialize),
    ) -> Result<()> {
        let text = if self.json { serde_json::to_string(report)? } else { report.to_string() };
        Ok(to.write_all(format!("{}\n", text.trim_end()).as_bytes())?)
    }
}

/// A line on the standard error. Unlike `eprintln!`, it survives a closed pipe.
pub(crate) fn note(line: impl Display) {
    let _ = Blocking(io::stderr()).write_all(format!("{line}\n").as_bytes());
}

/// A text of the library, with our options in place of its settings. Advice about any other is left out.
pub(crate) fn with_flags(text: &str) -> String {
    const FLAGS: [(&str, &str); 13] = [
        ("on_lag", "--on-lag"),
        ("allow_uids", "--allow-uid"),
        ("interface", "--interface"),
        ("local_addr", "--from"),
        ("peer_timeout", "--peer-timeout"),
        ("port_filter", "--port"),
        ("service_level", "--service-level"),
        ("slot_size", "--slot-size"),
        ("tls_client", "--tls-ca"),
        ("tls_server", "--tls-cert and --tls-key"),
        ("tls_server_name", "--tls-name"),
        ("traffic_class", "--traffic-class"),
        ("udp_path", "--path"),
    ];
    let replace = |text: String, (setter, flag)| text.replace(&format!("`Config::{setter}`"), flag);
    let mut text = FLAGS.into_iter().fold(text.to_owned(), replace);
    while let Some(at) = text.find("`Config::") {
        let start = ["; ", ", or "].iter().filter_map(|joint| text[..at].rfind(joint)).max();
        let end = text[at..].find([';', ')', '\n']).map_or(text.len(), |len| at + len);
        match start {
            Some(start) => text.replace_range(start..end, ""),
            None => text.replace_range(at..at + "`Config::".len(), "the built-in `"),
        }
    }
    text
}

/// The standard error, for the library's log, which is written an event at a time.
pub(crate) struct Log;

impl std::io::Write for Log {
    fn write(&mut self, event: &[u8]) -> std::io::Result<usize> {
        Blocking(std::io::stderr())
            .write_all(with_flags(&String::from_utf8_lossy(event)).as_bytes())
            .map(|()| event.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Three digits, a prefix and the unit, such as `1.25 MB/s` or `1.25 M packets/s`.
pub(crate) fn scaled(value: f64, unit: &str) -> String {
    let prefixes =
        [(1e9, "G"), (1e6, "M"), (1e3, "k"), (1.0, ""), (1e-3, "m"), (1e-6, "µ"), (1e-9, "n")];
    let (factor, prefix) =
        prefixes.into_iter().find(|&(factor, _)| value >= factor).unwrap_or((1.0, ""));
    let value = value / factor;
    let decimals = if value >= 100.0 { 0 } else { 1 + usize::from(value < 10.0) };
    let is_word = unit.len() > "B/s".len();
    let gap = if is_word && !prefix.is_empty() { " " } else { "" };
    format!("{value:.decimals$} {prefix}{gap}{unit}")
}

/// Lost packets, by cause.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Drops {
    pub(crate) no_room: u64,
    pub(crate) too_long: u64,
    pub(crate) malformed: u64,
    pub(crate) fragment: u64,
    pub(crate) truncated: u64,
    pub(crate) undecoded: u64,
    /// The JSON has it beside the counts, so that those can be summed.
    #[serde(skip)]
    pub(crate) is_lower_bound: bool,
}

impl Drops {
    pub(crate) fn sum(all: impl IntoIterator<Item = verbstream::Drops>) -> Self {
        all.into_iter().fold(Self::default(), |sum, drops| Self {
            no_room: sum.no_room + drops.no_room,
            too_long: sum.too_long + drops.too_long,
            malformed: sum.malformed + drops.malformed,
            fragment: sum.fragment + drops.fragment,
            truncated: sum.truncated + drops.truncated,
            undecoded: sum.undecoded + drops.undecoded,
            is_lower_bound: sum.is_lower_bound || drops.is_lower_bound,
        })
    }

    pub(crate) fn total(&self) -> u64 {
        self.causes().iter().map(|(count, _)| count).sum()
    }

    fn causes(&self) -> [(u64, &'static str); 6] {
        [
            (self.no_room, "for a full receive buffer"),
            (self.too_long, "too long (see --slot-size)"),
            (self.malformed, "malformed"),
            (self.fragment, "stray fragments"),
            (self.truncated, "cut short by the capture"),
            (self.undecoded, "encrypted or of an unknown protocol"),
        ]
    }
}

impl Display for Drops {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}{} dropped",
            if self.is_lower_bound { "at least " } else { "" },
            self.total()
        )?;
        let mut causes = self.causes().into_iter().filter(|&(count, _)| count > 0);
        causes.try_for_each(|(count, cause)| write!(f, ", {count} {cause}"))
    }
}

/// The frames of captures that held no wanted UDP, by protocol.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Skipped(BTreeMap<String, u64>);

impl Skipped {
    pub(crate) fn sum(all: impl IntoIterator<Item = (String, u64)>) -> Self {
        let mut sum = Self::default();
        all.into_iter().for_each(|(name, frames)| *sum.0.entry(name).or_default() += frames);
        sum
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each = Vec::from_iter(self.0.iter().map(|(name, frames)| format!("{frames} {name}")));
        write!(f, "frames skipped: {}", each.join(", "))
    }
}

/// What `capture` took, or `replay` sent.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Summary {
    pub(crate) packets: u64,
    /// Of UDP payload.
    pub(crate) bytes: u64,
    pub(crate) seconds: f64,
    pub(crate) drops: Drops,
    pub(crate) drops_are_lower_bound: bool,
    pub(crate) skipped: Skipped,
    /// Only of `replay`: see `SendStats`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) send_dropped: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) send_rejected: Option<u64>,
}

impl Summary {
    pub(crate) fn count_losses(&mut self, queues: &[RecvQueue]) {
        self.drops = Drops::sum(queues.iter().map(|rx| rx.stats().drops));
        self.drops_are_lower_bound = self.drops.is_lower_bound;
        self.skipped = Skipped::sum(queues.iter().flat_map(RecvQueue::skipped));
    }

    pub(crate) fn rates_since(&self, before: &Self, time: Duration) -> String {
        let rate = |amount: u64, unit| scaled(amount as f64 / time.as_secs_f64().max(1e-3), unit);
        let (packets, bytes) = (
            rate(self.packets - before.packets, "packets/s"),
            rate(self.bytes - before.bytes, "B/s"),
        );
        format!("{} packets, {packets}, {bytes}; {}", self.packets, self.drops)
    }
}

impl Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { packets, bytes, seconds, drops, skipped, .. } = self;
        write!(f, "{packets} packets, {bytes} bytes of payload, in {seconds:.3} s; {drops}")?;
        if skipped.is_empty() { Ok(()) } else { write!(f, "; {skipped}") }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn figures_have_three_digits_and_a_prefix() {
        let figures = [0.0, 2.5e-7, 12.34, 1_250_000.0].map(|value| super::scaled(value, "s"));
        assert_eq!(figures, ["0.00 s", "250 ns", "12.3 s", "1.25 Ms"]);
        assert_eq!(super::scaled(441e3, "packets/s"), "441 k packets/s");
    }
}
