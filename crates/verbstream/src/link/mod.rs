//! A connection over any [`Fabric`]: credits, packing, the keepalive and the close.
//!
//! Writers fill send contexts, and whoever finds the link idle posts what is committed. One queue of
//! completions serves both directions, so any task that drains it advances both.

mod connect;
mod contexts;
mod driver;
mod engine;
mod fabric;
#[cfg(test)]
mod fake;

mod packetizer;
mod peer_loans;
mod poster;
mod prober;
mod protocol;
mod requests;
mod rota;
mod sleepers;
mod slots;
mod source;
mod standby;
#[cfg(test)]
mod tests;
mod wire;

pub(crate) use connect::{Loans, Setup, start};
pub(crate) use contexts::SendContexts;
pub(crate) use driver::Monitor;
pub(crate) use engine::SharedEngine;
pub(crate) use fabric::{Body, Completion, Fabric, Proof, Request, SlotKeeper, Traits};
pub(crate) use packetizer::Packet;
pub(crate) use peer_loans::PeerLoans;
pub(crate) use standby::Standby;
