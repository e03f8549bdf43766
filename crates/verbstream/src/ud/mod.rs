//! `rdma-ud://`: unreliable datagrams, to one receiver or to a multicast group.
//!
//! A sender asks rdma_cm once for its receiver's queue pair or joins the group, and from then on
//! neither end hears of the other except through the datagrams.

mod adapter;
mod format;
mod receiver;
mod sender;
mod setup;
mod source;
mod station;

pub(crate) use receiver::bind;
pub(crate) use sender::connect;
