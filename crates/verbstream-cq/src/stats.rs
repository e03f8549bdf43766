//! Counts that a queue reports.

/// Running totals of one queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Messages handed over. Peeked and discarded ones do not count.
    pub messages: u64,
    /// Payload bytes of those messages.
    pub bytes: u64,
    /// Calls that handed over messages.
    pub batches: u64,
    /// Drains of the source.
    pub polls: u64,
    /// Times the source was asked for a notification.
    pub arms: u64,
    /// Times a caller went to sleep.
    pub sleeps: u64,
    /// Times a caller polled in a loop before it yielded or slept.
    pub spins: u64,
    /// Messages copied out of the source's own buffers.
    pub copied: u64,
    /// Messages dropped by `discard`.
    pub discarded: u64,
    /// Datagrams that were lost, as far as the source can know.
    pub drops: Drops,
}

/// Lost datagrams, by cause. A connection loses none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Drops {
    /// No slot was free. A device that drops these in silence leaves them uncounted.
    pub no_room: u64,
    /// The payload was longer than a slot, or than the largest message that the queue takes.
    pub too_long: u64,
    /// The headers made no sense.
    pub malformed: u64,
    /// It was a fragment of a packet that could not be put together.
    pub fragment: u64,
    /// A capture kept only its first bytes.
    pub truncated: u64,
    /// A capture has it encrypted, or in an unknown protocol that may carry UDP.
    pub undecoded: u64,
    /// A subscriber was a window behind its publisher, and skipped it. The count is exact.
    pub lagged: u64,
    /// More may be lost than `no_room` says: receive offload (GRO) was on, and the kernel counts the
    /// packets that it had joined as one drop.
    pub is_lower_bound: bool,
}

impl Drops {
    /// The sum of every cause.
    pub fn total(&self) -> u64 {
        self.no_room
            + self.too_long
            + self.malformed
            + self.fragment
            + self.truncated
            + self.undecoded
            + self.lagged
    }
}

/// What a `discard` threw away.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Discarded {
    /// The number of messages.
    pub messages: u64,
    /// Their payload bytes.
    pub bytes: u64,
}

impl Discarded {
    pub(crate) fn add(&mut self, more: Self) {
        self.messages += more.messages;
        self.bytes += more.bytes;
    }
}
