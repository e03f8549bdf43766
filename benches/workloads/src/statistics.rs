//! Order statistics.

use serde::{Deserialize, Serialize};

/// The value below which `fraction` of `sorted` lies, interpolated between neighbours.
pub fn quantile(sorted: &[f64], fraction: f64) -> Option<f64> {
    let rank = fraction * sorted.len().checked_sub(1)? as f64;
    let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
    Some(below + (above - below) * rank.fract())
}

/// The median and range of some runs.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[expect(missing_docs, reason = "the names say it all")]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    /// `None` if there are no values.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut sorted: Vec<f64> = values.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        Some(Self { median: quantile(&sorted, 0.5)?, min: *sorted.first()?, max: *sorted.last()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_an_odd_count_is_its_middle_value() {
        assert_eq!(Spread::of([9.0, 1.0, 2.0]), Some(Spread { median: 2.0, min: 1.0, max: 9.0 }));
    }

    #[test]
    fn the_median_of_an_even_count_lies_between_two_values() {
        assert_eq!(Spread::of([4.0, 1.0, 2.0, 9.0]).unwrap().median, 3.0);
    }

    #[test]
    fn quantiles_reach_both_ends() {
        let sorted: Vec<f64> = (0..=100).map(f64::from).collect();
        let found = [0.0, 0.99, 1.0].map(|fraction| quantile(&sorted, fraction));
        assert_eq!(found, [Some(0.0), Some(99.0), Some(100.0)]);
    }

    #[test]
    fn no_runs_give_no_figure() {
        assert_eq!(Spread::of([]), None);
    }
}
