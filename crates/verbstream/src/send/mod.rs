//! Sending, above the transports.

mod backlog;
mod batch;
mod bulk_copy;
mod counter;
mod deadline;

mod ending;
mod large;
mod loan;

mod message;
mod outbox;
mod parts;
mod permit;
mod pieces;

mod queue;
mod room;
mod sink;
mod wait_list;
mod wire;
mod writer;

pub(crate) use backlog::Offered;
pub(crate) use deadline::{CloseDeadline, CloseProgress};
pub(crate) use ending::Direction;
pub use loan::Loan;

pub(crate) use outbox::{Outbox, free_pages};

pub use permit::{Permit, PermitPart};
pub use queue::{SendQueue, SendStats};
pub use sink::MessageSink;
pub(crate) use wire::{FlushTicket, Geometry, SharedDoorbell, Wire};
