//! This process's memory, as the kernel counts it.

use std::fs;
use std::time::Duration;

use crate::KIB;

/// The size that `text`, from `/proc`, gives for `field`, such as `Size:`. Fails if it has none.
pub fn bytes_in(text: &str, field: &str) -> usize {
    let value = text.lines().find_map(|line| line.strip_prefix(field)).expect(field);
    value.trim_end_matches("kB").trim().parse::<usize>().unwrap() * KIB
}

/// A size from `/proc/self/status`, such as `VmRSS:`.
pub fn status_bytes(field: &str) -> usize {
    bytes_in(&fs::read_to_string("/proc/self/status").unwrap(), field)
}

/// The memory that is registered with devices.
pub fn locked_bytes() -> usize {
    status_bytes("VmPin:")
}

/// Waits until no memory is registered. Ends that were dropped let go of theirs in the background.
pub async fn unlocked() {
    unlocked_to(0).await;
}

/// Waits until at most `most` bytes are registered.
pub async fn unlocked_to(most: usize) {
    while locked_bytes() > most {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
