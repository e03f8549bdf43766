//! Plain verbs, for peers that are not verbstream: one message is one SEND, and nothing else is sent.
//!
//! [`Config::plain`](crate::Config::plain) connects through rdma_cm. An [`Endpoint`] is for programs
//! that exchange their queue pairs' [`Details`] in some other way.

mod driver;
mod endpoint;
mod handshake;
mod overrun;
mod prober;
mod receiver;
mod sender;
mod shared;

pub use endpoint::{Details, Endpoint};
pub(super) use handshake::{accept, connect};

use std::time::Duration;

/// With no credits, a peer that finds no receive repeats its send after this time. It is what
/// perftest and rdma-core's examples use.
const RNR_TIMER: Duration = Duration::from_micros(640);
