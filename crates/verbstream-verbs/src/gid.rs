//! The addresses of a port.

#![allow(unsafe_code)]

use std::net::Ipv6Addr;

use crate::{Device, sys};

/// One entry of a port's table of global identifiers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gid {
    /// Its place in the table.
    pub index: u8,
    /// On RoCE, an address of the interface; one of IPv4 is mapped into IPv6.
    pub address: Ipv6Addr,
    /// The protocol that it is for.
    pub kind: GidKind,
    /// The index of its network interface, if it has one.
    pub interface: Option<u32>,
}

/// The protocol that a [`Gid`] is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GidKind {
    /// InfiniBand, and also iWARP.
    InfiniBand,
    /// RoCE directly over Ethernet.
    RoceV1,
    /// RoCE over UDP, which crosses routers.
    RoceV2,
}

impl Device {
    /// The GIDs of a port, up to index 255. Before rdma-core 32 it is empty.
    pub fn gid_table(&self, port: u8) -> Vec<Gid> {
        let convert = |entry: sys::ibv_gid_entry| Gid {
            index: entry.gid_index as u8,
            // SAFETY: any bytes are a valid array.
            address: unsafe { entry.gid.raw }.into(),
            kind: match entry.gid_type {
                sys::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
                sys::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
                _ => GidKind::InfiniBand,
            },
            interface: Some(entry.ndev_ifindex).filter(|&index| index != 0),
        };
        self.gids(port).map(convert).collect()
    }
}
