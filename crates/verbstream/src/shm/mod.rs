//! `shm://`: the send contexts are the wire, in memory that both processes map.
//!
//! A Unix socket carries the handshake and control messages, and its end or a pidfd shows a peer's
//! death. An eventfd is signalled only when the receiver sleeps.

mod aio;
mod channel;
mod driver;
mod eventfd;
mod foreign;
mod handshake;
mod pacer;
mod process;
mod segment;
mod socket;
mod source;
mod user;
mod wire;

pub(crate) use handshake::{connect, listen, pair};

/// The default of `Config::max_peers`. Each peer takes four descriptors.
pub(crate) const MAX_PEERS: usize = 4096;
