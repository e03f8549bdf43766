//! A link over a reliable-connection (RC) queue pair.

mod fabric;
mod handshake;
mod landing;
mod loans;
mod monitor;
mod queues;
mod remote;
#[cfg(test)]
mod tests;

pub(super) use handshake::{accept, connect, refuse};
