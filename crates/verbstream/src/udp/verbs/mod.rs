//! The verbs path: the card writes whole frames into the slots, and they are parsed there.
//!
//! It has no driver. Whoever looks at the queue polls the card, and learns of its faults.

mod checksum;
mod frames;
mod setup;
mod source;
mod station;
mod strays;

pub(super) use setup::open;
