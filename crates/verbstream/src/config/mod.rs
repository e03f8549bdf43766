//! Settings: plain data, checked when they are used.

mod auto;
mod check;
mod lag;
mod network;
mod peer_info;
mod plain;
mod port;
mod setters;
mod settings;
mod udp;

pub use auto::Transport;
pub use lag::Lag;
pub(crate) use network::{NetworkSettings, SEND_WINDOW};
pub use peer_info::{PeerCred, PeerInfo};
pub use settings::Config;
pub use udp::UdpPath;
pub(crate) use udp::UdpSettings;
