//! Figures as a person reads them.

use verbstream_workloads::statistics::Spread;

use crate::catalog::Metric;

/// Three significant digits, and no exponent.
pub(super) fn digits(value: f64) -> String {
    if value == 0.0 {
        return "0".into();
    }
    let decimals = (2.0 - value.abs().log10().floor()).max(0.0) as usize;
    format!("{value:.decimals$}")
}

/// A unit that suits some figures.
#[derive(Clone, Copy)]
pub(super) struct Unit {
    pub(super) name: &'static str,
    pub(super) size: f64,
}

impl Unit {
    /// The largest unit of `metric` that `value` fills.
    pub(super) fn of(metric: Metric, value: f64) -> Self {
        let units = match metric {
            Metric::MessagesPerSecond => [("M/s", 1e6), ("k/s", 1e3), ("/s", 1.0)],
            Metric::BytesPerSecond { .. } => [("GB/s", 1e9), ("MB/s", 1e6), ("kB/s", 1e3)],
            Metric::MedianOneWaySeconds
            | Metric::MeanRoundTripSeconds
            | Metric::ReceiverCpuSeconds => [("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)],
        };
        let (name, size) = units.into_iter().find(|unit| value >= unit.1).unwrap_or(units[2]);
        Self { name, size }
    }
}

pub(super) fn figure(metric: Metric, value: f64) -> String {
    let unit = Unit::of(metric, value);
    format!("{} {}", digits(value / unit.size), unit.name)
}

pub(super) fn time(seconds: f64) -> String {
    figure(Metric::MedianOneWaySeconds, seconds)
}

/// The range, in the unit of the median.
pub(super) fn range(metric: Metric, spread: Spread) -> String {
    let unit = Unit::of(metric, spread.median);
    format!("{} to {}", digits(spread.min / unit.size), digits(spread.max / unit.size))
}

pub(super) fn name(metric: Metric) -> &'static str {
    match metric {
        Metric::MessagesPerSecond => "Messages",
        Metric::BytesPerSecond { .. } => "Bandwidth",
        Metric::MedianOneWaySeconds => "One way",
        Metric::MeanRoundTripSeconds => "Round trip",
        Metric::ReceiverCpuSeconds => "Receiver's CPU",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_cost_is_not_rounded_to_nothing() {
        assert_eq!(
            [0.0, 0.000_001_9, 1.5, 1234.5].map(digits),
            ["0", "0.00000190", "1.50", "1234"]
        );
    }

    #[test]
    fn a_figure_takes_the_unit_that_it_fills() {
        assert_eq!(figure(Metric::MessagesPerSecond, 15_625.0), "15.6 k/s");
        assert_eq!(figure(Metric::BytesPerSecond { size: 4096 }, 6.5e9), "6.50 GB/s");
        assert_eq!(time(280e-9), "280 ns");
    }
}
