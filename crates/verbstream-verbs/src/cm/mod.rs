//! rdma_cm: finding a device by IP address, and making connections.

mod channel;
mod datagram_id;
mod event;
mod id;
mod owned_id;
mod params;
mod path;
mod removal;
mod socket_address;

pub use channel::CmChannel;
pub use event::CmEvent;
pub(crate) use id::ack_timeout_exponent;
pub use id::{CmId, CmIdKey};
pub(crate) use owned_id::OwnedId;
pub use params::ConnectParams;
pub(crate) use params::{MAX_RETRY_COUNT, MAX_RNR_RETRY_COUNT};
pub(crate) use path::MAX_SERVICE_LEVEL;
#[cfg(test)]
pub(crate) use path::PATH_DATA_LEN;
pub use path::Path;
pub use removal::release_removed_devices;
pub(crate) use socket_address::SocketAddress;
