//! UDP packets in bulk, with no runtime: the parts of verbstream's `udp://` and `pcap://` that do
//! not need Tokio.

#[cfg(feature = "pcap")]
pub mod capture;
pub mod checksum;
pub mod frame;
pub mod pace;
pub mod socket;
