//! UDP packets in bulk, with no runtime: the parts of verbstream's `udp://` and `pcap://` that do
//! not need Tokio.
//!
//! This crate is internal to `verbstream`, and its API may change in any release.

#[cfg(feature = "pcap")]
pub mod capture;
pub mod checksum;
pub mod frame;
pub mod pace;
pub mod socket;
