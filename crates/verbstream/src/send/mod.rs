//! Sending, above the transports.

mod batch;
mod counter;
mod deadline;
mod deferred;
mod ending;
mod large;
mod message;
mod outbox;
mod pages;
mod permit;
mod queue;
mod room;
mod sink;
mod wait_list;
mod wire;
mod writer;

pub(crate) use deadline::CloseDeadline;
pub(crate) use outbox::Outbox;
pub(crate) use pages::free_pages;
pub use permit::{Permit, PermitPart};
pub use queue::{SendQueue, SendStats};
pub use sink::MessageSink;
pub(crate) use wire::{FlushTicket, Geometry, SharedDoorbell, Wire};
