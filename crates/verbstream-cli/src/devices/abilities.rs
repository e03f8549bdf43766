//! What a device can do, as the reports show it.

use std::fmt;

use serde::{Deserialize, Serialize};
use verbstream_verbs::Device;

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct Abilities {
    pub(super) connections: bool,
    datagrams: bool,
    shared_receive_queues: bool,
    memory_windows: bool,
    atomics: bool,
    inline_bytes: u32,
    read_depth: u8,
}

impl Abilities {
    /// `None` if the device cannot be tried, as when no more memory may be locked.
    pub(crate) fn of(device: &Device) -> Option<Self> {
        let (tried, limits) = (device.abilities().ok()?, device.limits().ok()?);
        Some(Self {
            connections: tried.has_connections,
            datagrams: tried.has_datagrams,
            shared_receive_queues: limits.max_shared_queues > 0,
            memory_windows: tried.has_windows,
            atomics: limits.has_atomics,
            inline_bytes: tried.inline_size,
            read_depth: limits.max_initiator_depth,
        })
    }
}

impl fmt::Display for Abilities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let features = [
            (self.connections, "connections"),
            (self.datagrams, "datagrams"),
            (self.shared_receive_queues, "SRQ"),
            (self.memory_windows, "memory windows"),
            (self.atomics, "atomics"),
        ];
        for (has, name) in features {
            write!(f, "{}{name}, ", if has { "" } else { "no " })?;
        }
        write!(f, "{} bytes inline, {} reads at once", self.inline_bytes, self.read_depth)
    }
}
