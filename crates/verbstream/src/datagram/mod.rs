//! Sending datagrams: one message in each, and no peer to wait for.
//!
//! A sender is a [`Transmitter`], of which [`send_queue`] makes a `SendQueue`.

mod arrivals;
mod backlog;
mod dispatch;
mod sender;
#[cfg(test)]
mod tests;
mod transmitter;

pub(crate) use sender::send_queue;
pub(crate) use transmitter::{CONTEXT_LEN, Datagram, Transmitter, wildcard_peer};
