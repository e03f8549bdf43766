//! Finds a dead link that is otherwise idle.

/// What to do at a tick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tick {
    /// Nothing.
    Alive,
    /// Send something that needs no receive, and that the device of a stopped process answers.
    Probe,
    /// Nothing has completed for the whole timeout.
    Dead,
}

/// Counts ticks and not time, so that a process which was itself stopped blames nobody.
#[derive(Debug, Default)]
pub struct Keepalive {
    heard: bool,
    quiet_ticks: u32,
}

impl Keepalive {
    /// The ticks in one timeout.
    pub const TICKS: u32 = 5;

    /// Reports a completion that took the peer's help: the link worked just now.
    pub fn heard(&mut self) {
        self.heard = true;
    }

    /// Reports a tick, and whether an answer is awaited.
    pub fn tick(&mut self, awaiting_completion: bool) -> Tick {
        if std::mem::take(&mut self.heard) {
            self.quiet_ticks = 0;
            return Tick::Alive;
        }
        self.quiet_ticks += 1;
        // The link may have died just after the tick before the last one that heard something.
        match awaiting_completion {
            false => Tick::Probe,
            true if self.quiet_ticks >= Self::TICKS - 1 => Tick::Dead,
            true => Tick::Alive,
        }
    }
}
