//! `udp://`: UDP packets, through a raw-packet queue pair where the card has one, else the kernel.

mod binding;
mod errors;
mod kernel;
mod pacer;
mod receiver;
mod sender;
mod settings;
mod target;
mod verbs;

pub use binding::{UdpBinding, UdpPath};
pub(crate) use receiver::bind;
pub(crate) use sender::connect;
pub(crate) use settings::Settings;
pub(crate) use target::{Target, Targets};
