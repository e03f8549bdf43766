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
