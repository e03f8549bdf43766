//! Sending, above the transports.

mod batch;
mod bulk_copy;
mod counter;
mod deadline;
mod deferred;
mod ending;
mod large;
mod loan;
mod loan_pool;
mod message;
mod outbox;
mod pages;
mod permit;
mod pooled;
mod queue;
mod room;
mod sink;
mod wait_list;
mod wire;
mod writer;

pub(crate) use deadline::{CloseDeadline, CloseProgress};
pub(crate) use ending::Direction;
pub use loan::Loan;
pub(crate) use loan_pool::{
    LoanPool, LoanRoute, LoanStatuses, MAX_UNFETCHED, Outgoing, PoolMemory,
};
pub(crate) use outbox::Outbox;
pub(crate) use pages::{free_gaps, free_pages};
pub use permit::{Permit, PermitPart};
pub use queue::{SendQueue, SendStats};
pub use sink::MessageSink;
pub(crate) use wire::{FlushTicket, Geometry, SharedDoorbell, Wire};
