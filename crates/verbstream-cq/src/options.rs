//! Settings of a stream.

/// How long a caller polls before it sleeps. All three give other tasks their turn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wait {
    /// Sleep at once: the least CPU time, and a wake-up's latency.
    Sleep,
    /// Poll for up to 25 µs first, unless recent polling found nothing. A task that shares its thread with
    /// other users of queues polls between their turns, up to 64 times, and sleeps at once on a socket.
    #[default]
    Adaptive,
    /// Never sleep: the least latency, for a whole core.
    Busy,
}

/// Settings of a [`CompletionStream`](crate::CompletionStream).
#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub(crate) wait: Wait,
    pub(crate) prefetch: usize,
}

impl Options {
    /// The most messages that a caller can have the buffer gather.
    pub const MAX_PREFETCH: usize = 1 << 22;
    /// The default of [`prefetch`](Self::prefetch): more than a device queue or ring holds.
    pub const DEFAULT_PREFETCH: usize = 1 << 20;

    /// The defaults.
    pub fn new() -> Self {
        Self { wait: Wait::default(), prefetch: Self::DEFAULT_PREFETCH }
    }

    /// How to wait. The default is [`Wait::Adaptive`].
    #[must_use]
    pub fn wait(mut self, wait: Wait) -> Self {
        self.wait = wait;
        self
    }

    /// How many messages a drain takes beyond those asked for; 0 turns pre-fetch off. The buffer
    /// never gathers more than [`MAX_PREFETCH`](Self::MAX_PREFETCH).
    #[must_use]
    pub fn prefetch(mut self, messages: usize) -> Self {
        self.prefetch = messages;
        self
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
