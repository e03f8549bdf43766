//! The kernel path: sockets, read into the slots by whoever looks at the queue.
//!
//! It has no driver. Between receive calls, packets wait in the sockets' buffers.

mod device;
mod gro;
mod reader;
mod sockets;

pub(super) use device::open;
