//! Posting work on memory that the caller manages.
//!
//! [`QueuePair`] here is what the safe [`QueuePair`](crate::QueuePair) is built on. It checks ranges
//! and sizes and counts send-queue slots, but leaves one thing to its caller: keeping away from
//! bytes that the device is using. Posting allocates nothing and takes no lock, beyond any that the
//! device's driver has. A chain of requests costs one doorbell.
//!
//! Completions come from [`CompletionQueue::poll`](crate::CompletionQueue::poll). A failed one does
//! not say whether it was a send or a receive, so let the ids say. Pass those of sends to
//! [`SendQueue::complete`], and stop posting at the first failure of either kind.

mod chain;
pub(crate) mod control;
mod datagram_pair;
mod packet_pair;
pub(crate) mod probe;
mod queue_pair;
mod receive_queue;
mod rnr_timer;
pub(crate) mod route;
mod send_queue;
mod send_request;
mod send_slots;
mod shared_receive_queue;

pub use chain::PostError;
pub use datagram_pair::{DatagramPair, DatagramRequest, DatagramSendQueue};
pub use packet_pair::{Flow, PacketPair};
pub use queue_pair::QueuePair;
pub use receive_queue::{ReceiveQueue, ReceiveRequest};
pub use send_queue::SendQueue;
pub use send_request::SendRequest;
pub use shared_receive_queue::SharedReceiveQueue;
