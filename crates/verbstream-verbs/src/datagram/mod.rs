//! What unreliable datagrams add: where they go, the groups, and the header before each.

mod address_handle;
mod header;
mod membership;

pub use address_handle::{AddressHandle, Destination};
pub use header::DatagramHeader;
pub use membership::{Membership, Participation};
