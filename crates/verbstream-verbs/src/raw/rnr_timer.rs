//! InfiniBand's five-bit code for how long a sender waits for a receiver that is not ready.

use std::time::Duration;

/// The code of the shortest wait of at least `wait`, or of the longest there is.
pub(super) fn code(wait: Duration) -> u8 {
    (1..32).find(|&code| duration(code) >= wait).unwrap_or(0)
}

/// In units of 10 µs the waits run 1, 2, 3, 4, 6, 8, 12, and so on.
pub(super) fn duration(code: u8) -> Duration {
    let units = match code % 32 {
        // The longest, where 32 would be.
        0 => 1 << 16,
        1 => 1,
        code => (2 + u64::from(code % 2)) << (code / 2 - 1),
    };
    Duration::from_micros(10 * units)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_rounds_up_to_the_next_code() {
        let micros = [0, 10, 11, 60, 640, 641, 491_520, 491_521, u64::MAX];
        assert_eq!(micros.map(Duration::from_micros).map(code), [1, 1, 2, 5, 12, 13, 31, 0, 0]);
    }
}
