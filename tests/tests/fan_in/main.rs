//! Many peers in one queue, over each transport and runtime.

mod endings;
mod hub;
mod large_messages;
mod loans;
mod membership;
mod model;
mod receiving;
mod replies;
mod server;
mod serving;
mod sharing;
