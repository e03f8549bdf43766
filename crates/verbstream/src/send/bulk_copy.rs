//! Copies long messages to shared memory, through the cache or past it, whichever has been faster.
//!
//! A store to a line that the receiver has read must first take that line from its core. Between
//! the chiplets of an EPYC that limits a copy to a third of what non-temporal stores reach, while
//! within one they are half as fast. The scheduler moves threads, so only a measurement can tell.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

/// Shorter copies would not earn back the clock and the fence. Measured.
pub(super) const SHORTEST_BULK: usize = 32 << 10;
/// One copy in this many is timed, and one timed copy in this many takes the slower way. Guesses.
const COPIES_PER_SAMPLE: u32 = 8;
const SAMPLES_PER_TRIAL: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stores {
    Cached,
    NonTemporal,
}

/// Relaxed throughout: these are hints, and writers that race only lose a sample.
#[derive(Debug, Default)]
pub(super) struct BulkCopier {
    copies: AtomicU32,
    /// Nanoseconds for a mebibyte with each kind of [`Stores`], or 0 if it is untried.
    costs: [AtomicU32; 2],
}

impl BulkCopier {
    #[inline(never)]
    pub(super) fn copy(&self, to: &mut [u8], from: &[u8]) {
        let (stores, is_timed) = self.choose();
        let start = is_timed.then(Instant::now);
        match stores {
            Stores::Cached => to.copy_from_slice(from),
            Stores::NonTemporal => copy_non_temporal(to, from),
        }
        if let Some(start) = start {
            let cost = (start.elapsed().as_nanos() << 20) / from.len().max(1) as u128;
            self.record(stores, cost.try_into().unwrap_or(u32::MAX));
        }
    }

    /// The way of the next copy, and whether to time it.
    fn choose(&self) -> (Stores, bool) {
        let count = self.copies.load(Relaxed).wrapping_add(1);
        self.copies.store(count, Relaxed);
        let [cached, non_temporal] = self.costs.each_ref().map(|cost| cost.load(Relaxed));
        // The receiver then reads from memory, so they must gain a little more than nothing.
        let is_faster = non_temporal > 0 && non_temporal.saturating_add(non_temporal / 8) < cached;
        let is_trial = count.is_multiple_of(COPIES_PER_SAMPLE * SAMPLES_PER_TRIAL);
        let stores = if is_faster != is_trial { Stores::NonTemporal } else { Stores::Cached };
        (stores, count.is_multiple_of(COPIES_PER_SAMPLE))
    }

    /// A page fault or an interrupt only ever adds time, so a cost falls at once and rises slowly.
    fn record(&self, stores: Stores, sample: u32) {
        let cost = &self.costs[stores as usize];
        let most = Some(cost.load(Relaxed)).filter(|&cost| cost > 0);
        cost.store(most.map_or(sample, |most| sample.min(most.saturating_add(most / 4))), Relaxed);
    }
}

#[cfg(target_arch = "x86_64")]
fn copy_non_temporal(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    /// A store that fills only part of a line would have to read the rest.
    #[repr(align(64))]
    struct Line([__m128i; 4]);

    // SAFETY: any bytes are a `Line`.
    let (head, lines, tail) = unsafe { to.align_to_mut::<Line>() };
    let (from_head, rest) = from.split_at(head.len());
    let (from_lines, from_tail) = rest.split_at(size_of_val(lines));
    head.copy_from_slice(from_head);
    tail.copy_from_slice(from_tail);
    for (line, from) in lines.iter_mut().zip(from_lines.as_chunks::<64>().0) {
        for (to, from) in line.0.iter_mut().zip(from.as_chunks::<16>().0) {
            // SAFETY: both are 16 bytes, `to` is aligned, and the fence comes before any other use.
            unsafe { _mm_stream_si128(to, _mm_loadu_si128(from.as_ptr().cast())) };
        }
    }
    // SAFETY: every x86-64 has it. It orders these stores before the commit, which a release does not.
    unsafe { _mm_sfence() };
}

#[cfg(not(target_arch = "x86_64"))]
fn copy_non_temporal(to: &mut [u8], from: &[u8]) {
    to.copy_from_slice(from);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn non_temporal_stores_copy_exactly_at_any_alignment() {
        let from = Vec::from_iter((0..400).map(|n| (n % 251 + 1) as u8));
        for (offset, len) in
            (0..70).flat_map(|offset| [0, 1, 63, 64, 129, 300].map(|len| (offset, len)))
        {
            let mut to = vec![0; 400];
            copy_non_temporal(&mut to[offset..][..len], &from[3..][..len]);
            let expected =
                [&vec![0; offset], &from[3..][..len], &vec![0; 400 - offset - len]].concat();
            assert_eq!(to, expected, "{len} bytes at {offset}");
        }
    }

    #[test]
    fn the_faster_stores_are_taken_as_the_costs_change() {
        let copier = BulkCopier::default();
        let non_temporal_of_640 = |costs: [u32; 2]| {
            let copy = || {
                let (stores, is_timed) = copier.choose();
                if is_timed {
                    copier.record(stores, costs[stores as usize]);
                }
                stores
            };
            std::iter::repeat_with(copy)
                .skip(128)
                .take(640)
                .filter(|&it| it == Stores::NonTemporal)
                .count()
        };
        let (near, far) = ([35_000, 90_000], [300_000, 100_000]);
        assert_eq!([near, far, near].map(non_temporal_of_640), [10, 630, 10]);
    }
}
