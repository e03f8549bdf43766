//! A link over a reliable-connection (RC) queue pair.

mod carrier;
mod fabric;
mod handshake;

mod loans;
mod monitor;
mod queues;
mod remote;
#[cfg(test)]
mod tests;

pub(super) use handshake::{accept, connect, refuse};
