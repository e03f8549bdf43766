//! The kernel path: sockets, read into the slots by whoever looks at the queue.
//!
//! It has no driver. Between receive calls, packets wait in the sockets' buffers.

mod intake;
mod sockets;
mod source;
mod train;

pub(super) use source::open;
