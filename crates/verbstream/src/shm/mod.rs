//! `shm://`: the send contexts are the wire, in memory that both processes map.
//!
//! A Unix socket carries the handshake and control messages, and its end shows a peer's death. An
//! eventfd is written only when the receiver sleeps.

mod channel;
mod driver;
mod handshake;
mod pacer;
mod segment;
mod source;
mod wire;

pub(crate) use handshake::{connect, listen, pair};

/// The default of `Config::max_peers`. Each peer takes four descriptors.
pub(crate) const MAX_PEERS: usize = 4096;
