//! `rdma://`: a reliable connection through rdma_cm.
//!
//! Writers fill send contexts in registered memory, and whoever finds the link idle posts what is
//! committed. One completion queue serves both directions, so any task that drains it advances all.

mod driver;
mod engine;
mod feed;
mod handshake;
mod hardware;
mod hub;
mod listening;
mod one_sided;
mod poster;
mod prober;
mod removals;
mod slots;
mod source;
mod wire;

pub(crate) use handshake::{RETRY_FOR_EVER, ack_timeout, connect, listen, rdma_addr, reject};
pub(crate) use one_sided::{Granted, Port, Registration, Work};
