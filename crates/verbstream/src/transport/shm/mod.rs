//! `shm://`: the send contexts are the wire, in memory that both processes map.
//!
//! A Unix socket carries the handshake and control messages, and its end or a pidfd shows a peer's
//! death. A message on it also wakes a receiver that sleeps.

mod carrier;
mod control;
mod driver;

mod handshake;

mod poll_pacer;
mod pools;
mod process;
mod remote;
mod segment;
mod socket;
mod socket_file;
mod source;
mod subscription;
mod user;
mod wire;

pub(crate) use handshake::{connect, connect_to_file, listen, listen_at_file, pair};
