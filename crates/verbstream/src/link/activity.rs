//! Whether one direction of a link carries data, judged once a tick by its count of packets.

#[derive(Default)]
pub(super) struct Activity {
    packets: u32,
    pub(super) was_busy: bool,
}

impl Activity {
    pub(super) fn is_idle(&mut self, packets: u32) -> bool {
        self.was_busy = std::mem::replace(&mut self.packets, packets) != packets;
        !self.was_busy
    }

    /// Whether this is the first idle tick after a busy one.
    pub(super) fn has_just_stopped(&mut self, packets: u32) -> bool {
        let was_busy = self.was_busy;
        self.is_idle(packets) && was_busy
    }
}
