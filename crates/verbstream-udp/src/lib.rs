//! UDP packets in bulk, with no runtime: the parts of verbstream's `udp://` and `pcap://` that do
//! not need Tokio.

pub mod frame;
pub mod socket;
