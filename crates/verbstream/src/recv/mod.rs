//! Receiving, above the transports.

mod batch;
mod byte_reader;
mod details;
mod inbox;
mod loan;
mod message;
mod queue;
mod run;
mod shared;
mod source;
mod streams;
mod watcher;

pub use batch::{Batch, Messages};
pub(crate) use byte_reader::ByteReader;
pub(crate) use details::Details;
pub(crate) use inbox::{Inbox, Origin};
pub(crate) use loan::Lender;
pub use message::{Message, MessageRef};
pub use queue::RecvQueue;
pub(crate) use run::{Lease, Run, Shape};
pub use shared::SharedRecvQueue;
pub(crate) use source::AnySource;
pub use streams::{BatchStream, MessageStream};
pub use watcher::Watcher;
