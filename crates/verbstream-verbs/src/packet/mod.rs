//! What a [`PacketPair`](crate::raw::PacketPair) is made from: a port, and rules.

mod interface;
mod port;
mod rule;

pub use port::EthernetPort;
pub use rule::FlowRule;
