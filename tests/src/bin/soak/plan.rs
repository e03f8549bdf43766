//! What is sent. Both ends work it out from the seed.

use std::ops::Range;
use std::time::{Duration, Instant};

use fastrand::Rng;
use verbstream_tests::KIB;

const MAX_LEN: usize = 512 * KIB;
/// A message is a slice of noise that starts at one of this many places.
const STARTS: usize = 64 * KIB;

pub(crate) struct Plan {
    pub(crate) total: u64,
    pub(crate) seed: u64,
    noise: Vec<u8>,
}

/// From 1 to 1,024 messages that are sent with no pause.
pub(crate) struct Burst {
    pub(crate) numbers: Range<u64>,
    /// The sender waits for the receiver to say that it has them.
    pub(crate) is_answered: bool,
    /// Messages of one length take paths of their own.
    common_len: Option<usize>,
}

impl Plan {
    pub(crate) fn new(total: u64, seed: u64) -> Self {
        let mut noise = vec![0; STARTS + MAX_LEN];
        Rng::with_seed(seed).fill(&mut noise);
        Self { total, seed, noise }
    }

    pub(crate) fn bursts(&self) -> impl Iterator<Item = Burst> {
        let (mut rng, mut next) = (Rng::with_seed(self.seed), 0);
        std::iter::from_fn(move || {
            let most = 1 << rng.u8(..=10);
            let numbers = next..self.total.min(next + rng.u64(1..=most));
            next = numbers.end;
            // Every other stretch has no answers, so that the window fills.
            let is_answered = next & 1 << 16 == 0 && rng.u8(..16) == 0;
            let common_len = (rng.u8(..4) == 0).then(|| rng.usize(..=128));
            (!numbers.is_empty()).then_some(Burst { numbers, is_answered, common_len })
        })
    }

    /// Up to 128 bytes; but one in 256 has up to 4 KiB, and one in 65,536 up to 512 KiB.
    #[inline]
    pub(crate) fn message(&self, burst: &Burst, n: u64) -> &[u8] {
        let bits = Rng::with_seed(self.seed ^ n.wrapping_mul(0x9e37_79b9_7f4a_7c15)).u64(..);
        let size = (bits >> 32) as usize;
        let len = burst.common_len.unwrap_or(match bits as u16 {
            0 => size % MAX_LEN,
            1..=256 => size % (4 * KIB),
            _ => size % 129,
        });
        &self.noise[(bits >> 16) as usize % STARTS..][..len]
    }
}

/// Holds the thread for up to twice the 25 µs that the other end polls before it sleeps. One pause
/// in 64 takes up to 2 ms, in which a window fills.
pub(crate) fn pause(rng: &mut Rng) {
    let most = if rng.u8(..64) == 0 { 2_000_000 } else { 50_000 };
    let until = Instant::now() + Duration::from_nanos(rng.u64(..most));
    while Instant::now() < until {
        std::hint::spin_loop();
    }
}
