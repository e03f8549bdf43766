//! The verbs path: the card writes whole frames into the slots, and they are parsed there.
//!
//! It has no driver. Whoever looks at the queue polls the card, and learns of its faults.

mod checksum;
mod device;
mod frames;
mod setup;
mod strays;

pub(super) use setup::open;
