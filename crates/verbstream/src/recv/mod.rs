//! Receiving, above the transports.

mod assembly;
mod batch;
mod byte_reader;
mod chunk;
mod inbox;
mod lender;

mod message;
mod metadata;
mod peer;

mod queue;
mod quota;
mod replies;
mod run;
mod shared;
mod slot_pool;
mod slot_source;
mod source;
mod span_tables;

mod streams;
mod unpack;
mod watcher;

pub use batch::{Batch, Messages};
pub(crate) use byte_reader::ByteReader;
pub(crate) use inbox::Inbox;
pub(crate) use lender::SlotLender;

pub use message::{Message, MessageRef};
pub(crate) use metadata::Metadata;
pub(crate) use metadata::Peer;
pub use peer::PeerId;

pub use queue::RecvQueue;
#[cfg(feature = "pcap")]
pub(crate) use quota::HeapQuota;
pub(crate) use replies::Replies;
pub(crate) use run::{Lease, Run, Shape};
pub use shared::SharedRecvQueue;
pub(crate) use slot_pool::SlotPool;
pub(crate) use slot_source::{SharedDevice, SlotDevice, SlotSource};
pub(crate) use source::{AnySource, lookahead};
pub use streams::{BatchStream, BatchesWithin, MessageStream};
pub(crate) use unpack::{FEW_ALIKE, MAX_TURN_RUN, Origin};
pub use watcher::Watcher;
