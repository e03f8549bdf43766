//! rdma_cm: finding a device by IP address, and making connections.

mod channel;
mod datagram_id;
mod event;
mod id;
mod owned_id;
mod params;
mod removal;
mod socket_address;

pub use channel::CmChannel;
pub use event::CmEvent;
pub use id::{CmId, CmIdKey};
pub(crate) use owned_id::OwnedId;
pub use params::ConnectParams;
pub use removal::release_removed_devices;
pub(crate) use socket_address::SocketAddress;
