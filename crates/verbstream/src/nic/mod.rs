//! An RDMA device for Tokio: rdma_cm, device events, completion queues and registered memory.

mod cm;
mod completions;
mod dial;
mod errors;
mod events;
mod memory;

pub(crate) use cm::Cm;
pub(crate) use completions::{Completions, POLL_LEN};
pub(crate) use dial::dial;
pub(crate) use errors::{device_removed, post_error};
pub(crate) use events::Events;
pub(crate) use memory::{ReceiveSlots, SendRegions, domain, if_spare, needing, or_lower, register};
