//! `udp://`: UDP packets, through a raw-packet queue pair where the card has one, else the kernel.

mod binding;
mod destination;
mod driver;
mod errors;
mod interface;
mod kernel;
mod link_monitor;
mod pacer;
mod peer_addresses;
mod receiver;
mod sender;
mod verbs;

pub use binding::UdpBinding;
pub(crate) use receiver::bind;
pub(crate) use sender::connect;
