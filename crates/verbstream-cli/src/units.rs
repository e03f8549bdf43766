//! Sizes, counts and durations, as people type them.

use std::time::Duration;

/// A `K` is 1,024 bytes.
pub(crate) fn size<T: TryFrom<usize>>(text: &str) -> Result<T, String> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim()).ok();
    let size = bytes.and_then(|bytes| T::try_from(bytes.try_into().ok()?).ok());
    size.ok_or_else(|| "give a size, such as 1500, 64K or 1MiB".into())
}

/// A `k` is 1,000.
pub(crate) fn count<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let count = parse_size::Config::new()
        .with_byte_suffix(parse_size::ByteSuffix::Deny)
        .parse_size(text.trim());
    count
        .ok()
        .and_then(|count| count.try_into().ok())
        .ok_or_else(|| "give a count, such as 500, 10k or 1e6".into())
}

/// Like a count, but it may be a fraction.
pub(crate) fn rate(text: &str) -> Result<f64, String> {
    let rate =
        text.trim().parse().ok().or_else(|| count::<u64>(text).ok().map(|count| count as f64));
    rate.filter(|&rate: &f64| rate > 0.0 && rate.is_finite())
        .ok_or_else(|| "give a number above 0, such as 0.5 or 10k".into())
}

/// A bare number is in seconds.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let duration = match text.trim().parse::<f64>() {
        Ok(seconds) => {
            (seconds > 0.0 && seconds.is_finite()).then(|| crate::pace::seconds(seconds))
        }
        Err(_) => humantime::parse_duration(&text.trim().to_lowercase()).ok(),
    };
    duration
        .filter(|it| !it.is_zero())
        .ok_or_else(|| "give a time above 0, such as 5s, 250ms or 2m".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_taken_as_they_are_typed() {
        assert_eq!(
            ["64KiB", "64K", "64 kb", " 65536", "0.0625M"].map(size::<usize>),
            [const { Ok(65_536) }; 5]
        );
        assert_eq!(
            ["1M", "1e6", "1_000_000", "1000k"].map(count::<u64>),
            [const { Ok(1_000_000) }; 4]
        );
        assert_eq!(
            ["1.5", "1.5s", "1500ms", "1s 500MS"].map(duration),
            [const { Ok(Duration::from_millis(1500)) }; 4]
        );
        assert_eq!(["0.5", "2k"].map(rate), [Ok(0.5), Ok(2000.0)]);
        for bad in ["", "-1", "1,5", "five", "1e99x", "nan"] {
            assert!(
                size::<usize>(bad).is_err()
                    && count::<u64>(bad).is_err()
                    && duration(bad).is_err()
                    && rate(bad).is_err(),
                "{bad}"
            );
        }
    }
}
