//! What the peers of one fan-in queue share on one device: a protection domain, a shared receive
//! queue (SRQ), a completion queue, and the registered memory for both directions. On a device
//! with no SRQ, each peer's queue pair takes its receive slots from the shared memory.
//!
//! The first peer makes it and the last takes it away, so it never keeps a removed device open.

mod allotments;
mod member;
mod own_receives;
mod pool;
mod shared;
mod sizes;

pub(super) use member::SrqMember;
pub(super) use shared::{MAX_PEERS, SharedReceives, SrqRegistry};
