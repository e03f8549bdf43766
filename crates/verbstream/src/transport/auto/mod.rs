//! `auto://`: it starts on TCP, and moves to shared memory or RDMA before `connect` returns.
//!
//! The listener offers a token for each way that it has. The client tries them in turn, and says over
//! TCP which one worked. The listener then hands out the connection that gave that token.

mod connect;
mod listening;
mod terms;

pub(crate) use connect::connect;
pub(crate) use listening::listen;
