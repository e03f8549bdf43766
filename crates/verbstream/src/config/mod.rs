//! Settings: plain data, checked when they are used.

mod auto;
mod check;
mod plain;
mod setters;
mod settings;
mod udp;

pub(crate) use auto::TokenUse;
pub use auto::Transport;
pub use settings::Config;
pub use udp::UdpPath;
pub(crate) use udp::UdpSettings;
