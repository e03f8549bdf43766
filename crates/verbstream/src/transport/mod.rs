//! What is particular to each transport.

pub(crate) mod auto;
#[cfg(feature = "pcap")]
pub(crate) mod pcap;
pub(crate) mod rdma;
pub(crate) mod shm;
pub(crate) mod tcp;
pub(crate) mod udp;
