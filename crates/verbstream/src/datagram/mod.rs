//! Datagrams, above the transports: one message in each, and no peer to wait for.
//!
//! A receiver fills the slots of a [`Pool`], and bounds what it moves out of them with a [`Spill`].
//! A sender is a [`Transmitter`], of which [`send_queue`] makes a `SendQueue`.

mod arrivals;
mod backlog;
mod dispatch;
mod open;
mod pool;
mod sender;
mod spill;
#[cfg(test)]
mod tests;
mod transmitter;

pub(crate) use open::{bind, connect, wildcard_peer};
pub(crate) use pool::Pool;
pub(crate) use sender::send_queue;
pub(crate) use spill::Spill;
pub(crate) use transmitter::{CONTEXT_LEN, Datagram, Transmitter};
