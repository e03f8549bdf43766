//! Settings: plain data, checked when they are used.

mod check;
mod plain;
mod setters;
mod settings;
mod udp;

pub use settings::Config;
pub use udp::UdpPath;
pub(crate) use udp::UdpSettings;
