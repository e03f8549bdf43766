//! What is particular to each transport.

#[cfg(feature = "pcap")]
pub(crate) mod pcap;
pub(crate) mod rdma;
pub(crate) mod shm;
pub(crate) mod tcp;
pub(crate) mod udp;
