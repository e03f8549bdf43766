//! The verbs path: the card writes whole frames into the slots, and they are parsed there.
//!
//! Whoever looks at the queue polls the card, and learns of its faults.

mod device;
mod frames;
mod setup;

pub(super) use device::PacketDevice;
pub(super) use setup::open;
