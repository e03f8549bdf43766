//! Remote memory where no device serves it: the owner's end of the connection checks and answers each request.
//!
//! Bytes go between the socket and a region or a buffer with no copy of ours, and only under the lock. So once a
//! grant or an operation has left the state, nothing touches its memory.

mod asking;
mod device;
mod frames;
mod offers;
mod serving;
mod state;

pub(crate) use device::Channel;
pub(crate) use state::Served;
