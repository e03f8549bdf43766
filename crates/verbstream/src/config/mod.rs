//! Settings: plain data, checked when they are used.

mod auto;
mod check;
mod network;
mod plain;
mod setters;
mod settings;
mod udp;

pub use auto::Transport;
pub(crate) use network::{NetworkSettings, SEND_WINDOW};
pub use settings::Config;
pub use udp::UdpPath;
pub(crate) use udp::UdpSettings;
