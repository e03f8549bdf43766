//! Watches one process for a stall, and for growing memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{process, thread};

use verbstream_tests::{KIB, status_bytes};

const STALL: Duration = Duration::from_secs(30);
/// The allocator keeps a few large messages' worth. A leak of one byte for each message is above
/// this in a full run.
const SLACK_KIB: u64 = 4096;
const SAMPLES: u64 = 100;

pub(crate) struct Vitals {
    role: &'static str,
    total: u64,
    /// Relaxed: it only has to change.
    done: Arc<AtomicU64>,
    /// Resident KiB, after each hundredth of the run.
    samples: Vec<u64>,
}

impl Vitals {
    /// The watch is on a thread, since a timer of the runtime could cover for a lost wake-up.
    pub(crate) fn watch(role: &'static str, total: u64) -> Self {
        let done = Arc::new(AtomicU64::new(0));
        let seen = done.clone();
        thread::spawn(move || {
            loop {
                let before = seen.load(Relaxed);
                thread::sleep(STALL);
                if seen.load(Relaxed) == before {
                    eprintln!("{role}: stalled for {STALL:?} after {before} messages");
                    process::exit(1);
                }
            }
        });
        Self { role, total, done, samples: Vec::new() }
    }

    pub(crate) fn note(&mut self, done: u64) {
        self.done.store(done, Relaxed);
        while (self.samples.len() as u64) < done * SAMPLES / self.total {
            self.samples.push(resident_kib());
        }
    }

    /// Compares the peak of the first tenth with that of the rest.
    pub(crate) fn verdict(&self) -> crate::Result<()> {
        let (first, rest) = self.samples.split_at(self.samples.len() / 10);
        let [first, rest] = [first, rest].map(|part| part.iter().copied().max().unwrap_or(0));
        println!("{}: {first} KiB resident in the first tenth, {rest} KiB after it", self.role);
        if rest <= first + SLACK_KIB { Ok(()) } else { Err("its memory grew".into()) }
    }
}

fn resident_kib() -> u64 {
    (status_bytes("VmRSS:") / KIB) as u64
}
