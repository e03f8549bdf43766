//! One queue that publishes to every peer of a listener, above the transports.
//!
//! Writers fill send contexts as on any connection. Whoever commits then numbers the records and moves them to one
//! log, once, however many subscribers there are. A subscriber of the same user maps that log and reads it in place.
//! For any other a task reads it, and sends the same records on that connection.

mod arena;
mod feed;
mod follower;
mod relay;
mod seats;
mod sequencer;
mod store;
mod subscriber;
mod task;
mod wire;

pub(crate) use follower::Follower;
