//! The kernel's UDP sockets, many packets to a system call. None of them blocks.

mod address;
mod error_queue;
mod interface;
mod option;
mod reader;
mod receiver;
mod sender;
mod writer;

pub use interface::{Interface, LinkState};
pub use reader::{Arrival, MAX_ARRIVAL_LEN, Reader};
pub use receiver::RecvSocket;
pub use sender::SendSocket;
pub use writer::{Losses, Writer};
