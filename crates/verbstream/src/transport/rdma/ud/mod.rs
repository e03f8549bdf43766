//! `rdma-ud://`: unreliable datagrams, to one receiver or to a multicast group.
//!
//! A sender asks rdma_cm once for its receiver's queue pair or joins the group, and from then on
//! neither end hears of the other except through the datagrams.

mod device;
mod format;
mod queue_pair;
mod receiver;
mod sender;
mod setup;
mod slots;

pub(crate) use receiver::bind;
pub(crate) use sender::connect;
