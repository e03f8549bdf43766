//! Receiving, above the transports.

mod batch;
mod byte_reader;
mod inbox;
mod lender;
mod membership;
mod message;
mod metadata;
mod peer;
mod queue;
mod quota;
mod run;
mod shared;
mod slot_pool;
mod slot_source;
mod source;
mod streams;
mod watcher;

pub use batch::{Batch, Messages};
pub(crate) use byte_reader::ByteReader;
pub(crate) use inbox::{Inbox, Origin};
pub(crate) use lender::SlotLender;
pub(crate) use membership::{FanInQueue, Membership};
pub use message::{Message, MessageRef};
pub(crate) use metadata::Metadata;
pub(crate) use peer::Peer;
pub use peer::PeerId;
pub use queue::RecvQueue;
pub(crate) use quota::HeapQuota;
pub(crate) use run::{Lease, Run, Shape};
pub use shared::SharedRecvQueue;
pub(crate) use slot_pool::SlotPool;
pub(crate) use slot_source::{SharedDevice, SlotDevice, SlotSource};
pub(crate) use source::AnySource;
pub use streams::{BatchStream, MessageStream};
pub use watcher::Watcher;
