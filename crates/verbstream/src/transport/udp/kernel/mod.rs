//! The kernel path: sockets, read into the slots by whoever looks at the queue.

mod device;
mod gro;
mod reader;
mod sockets;

pub(super) use device::SocketDevice;
