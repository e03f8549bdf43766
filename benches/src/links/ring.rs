//! A bare ring, as the limit of the rate: one writer, messages of one size packed end to end, no
//! framing, no wake-up and no check on the peer.
//!
//! The first counter holds the bytes written, and the second the bytes read.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::hint::spin_loop;
use std::slice::ChunksExact;
use std::sync::atomic::Ordering::{Acquire, Release};

use anyhow::{Result, ensure};
use verbstream_workloads::{Job, Outcome, Role, Rx, Tx};

use super::mapping::Mapping;
use super::rendezvous;

const CAPACITY: u64 = 1 << 20;
/// The reader gives room back in steps, so that the writer seldom misses on the counter.
const RELEASE_STEP: u64 = CAPACITY / 8;
/// Each look takes the counter's line from the writer. A reader that looks at once follows it line
/// by line, at a fraction of the rate; this ring gives up latency to avoid that.
const PAUSES_BEFORE_A_LOOK: u32 = 128;

pub(crate) async fn run(job: &Job, role: Role, address: &str) -> Result<Outcome> {
    ensure!(
        job.size.is_power_of_two() && (job.size * job.send_batch) as u64 <= CAPACITY / 2,
        "the bare ring needs a size that is a power of two, and a batch that half fills it at most"
    );
    let [own, peers] = Mapping::exchange(&rendezvous::connect(role, address)?, CAPACITY as usize)?;
    let mut tx = Writer { memory: own, written: 0, limit: CAPACITY };
    let mut rx = Reader { memory: peers, size: job.size, read: 0, written: 0, released: 0 };
    verbstream_workloads::run(job, role, &mut tx, &mut rx).await
}

struct Writer {
    memory: Mapping,
    written: u64,
    /// How far `written` may go, as last seen.
    limit: u64,
}

impl Writer {
    #[inline]
    fn write(&mut self, message: &[u8]) {
        let end = self.written + message.len() as u64;
        while end > self.limit {
            spin_loop();
            // Pairs with the reader's release: it has finished with these bytes.
            self.limit = self.memory.second_counter().load(Acquire) + CAPACITY;
        }
        let offset = (self.written % CAPACITY) as usize;
        // SAFETY: the reader has released these bytes, and they are not yet published again.
        unsafe { self.memory.bytes_mut(offset, message.len()) }.copy_from_slice(message);
        self.written = end;
    }

    #[inline]
    fn publish(&self) {
        // Hands the bytes to the reader's acquire.
        self.memory.first_counter().store(self.written, Release);
    }
}

impl Tx for Writer {
    type Error = Infallible;

    #[inline]
    async fn send(&mut self, message: &[u8]) -> Result<(), Infallible> {
        self.write(message);
        self.publish();
        Ok(())
    }

    #[inline]
    async fn send_batch(&mut self, messages: ChunksExact<'_, u8>) -> Result<(), Infallible> {
        messages.for_each(|message| self.write(message));
        self.publish();
        Ok(())
    }
}

struct Reader {
    memory: Mapping,
    size: usize,
    read: u64,
    /// The writer's counter, as last seen.
    written: u64,
    released: u64,
}

impl Rx for Reader {
    #[inline]
    async fn receive(&mut self, most: usize, mut read: impl FnMut(&[u8])) -> Result<()> {
        while self.read == self.written {
            (0..PAUSES_BEFORE_A_LOOK).for_each(|_| spin_loop());
            // Pairs with the writer's release: the bytes below it are complete.
            self.written = self.memory.first_counter().load(Acquire);
        }
        let offset = self.read % CAPACITY;
        let length = (self.written - self.read).min(CAPACITY - offset) as usize;
        let length = length.min(most.saturating_mul(self.size));
        // SAFETY: these bytes are published and not yet released, so the writer leaves them alone.
        let messages = unsafe { self.memory.bytes(offset as usize, length) };
        messages.chunks_exact(self.size).for_each(&mut read);
        self.read += length as u64;
        if self.read - self.released >= RELEASE_STEP {
            // Hands the room to the writer's acquire.
            self.memory.second_counter().store(self.read, Release);
            self.released = self.read;
        }
        Ok(())
    }
}
