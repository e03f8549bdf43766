//! Finding the device and the port behind a network interface.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::interface::Interface;
use crate::{Device, Error, ErrorKind, Result};

/// An Ethernet header and two VLAN tags, none of which an MTU counts.
const FRAMING_LEN: usize = 14 + 2 * 4;

/// The port of a device that carries an Ethernet interface.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EthernetPort {
    /// The device, in a context of its own.
    pub device: Device,
    /// The port's number on the device, from 1.
    pub number: u8,
    /// The interface's name.
    pub interface: String,
    /// The interface's hardware address.
    pub mac: [u8; 6],
    /// The longest frame that the port lets in, at the largest MTU that its interfaces have now.
    pub max_frame_len: usize,
}

impl EthernetPort {
    /// Finds and opens the device behind the interface with that index, which may be a VLAN on a
    /// card that has RoCE turned on. This opens each device in turn, so it blocks.
    ///
    /// # Errors
    ///
    /// [`NoDevice`](ErrorKind::NoDevice) if the interface is not Ethernet, or no device carries it.
    /// If a device could not be asked and no other carries it, that device's error.
    pub fn of_interface(index: u32) -> Result<Self> {
        let interface = Interface::by_index(index)?;
        let none = |why| {
            let text = format!("{} {why}; use an interface that `rdma link` lists", interface.name);
            Error::new(ErrorKind::NoDevice, text)
        };
        let mac = interface.mac.ok_or_else(|| none("is not an Ethernet interface"))?;
        let mut failure = None;
        for name in Device::names().map_err(without_a_software_device)? {
            let found = Device::open(&name)
                .and_then(|device| Ok((find_port(&device, index, &interface)?, device)));
            match found {
                Ok((Some((number, mtu)), device)) => {
                    let max_frame_len = mtu as usize + FRAMING_LEN;
                    return Ok(Self {
                        device,
                        number,
                        interface: interface.name,
                        mac,
                        max_frame_len,
                    });
                }
                Ok((None, _)) => {}
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        Err(failure.unwrap_or_else(|| none("belongs to no RDMA device")))
    }
}

/// The usual remedy for having no device is to add Soft-RoCE, which has no raw packets.
fn without_a_software_device(error: Error) -> Error {
    match (error.kind(), error.raw_os_error()) {
        (kind @ ErrorKind::NoDevice, Some(errno)) => {
            let remedy = "raw packets need an RDMA card and the ib_uverbs module";
            Error::explained(kind, "list RDMA devices", errno, remedy)
        }
        _ => error,
    }
}

/// The port that carries the interface, and the largest MTU on it: a VLAN's may be below its parent's.
fn find_port(device: &Device, index: u32, interface: &Interface) -> Result<Option<(u8, u32)>> {
    for number in 1..=device.limits()?.ports {
        let carried: BTreeSet<_> = device.gids(number).map(|entry| entry.ndev_ifindex).collect();
        if carried.contains(&index) {
            let others = carried.into_iter().filter_map(|index| Interface::by_index(index).ok());
            return Ok(Some((number, others.map(|other| other.mtu).fold(interface.mtu, u32::max))));
        }
    }
    Ok(port_in_sysfs(device, &interface.name).map(|number| (number, interface.mtu)))
}

/// A card with RoCE turned off has no GIDs, but shares a PCI function with its interfaces.
fn port_in_sysfs(device: &Device, interface: &str) -> Option<u8> {
    // SAFETY: an open context keeps its device alive, and the library ends the path with a NUL.
    let path =
        unsafe { CStr::from_ptr((&raw const (*(*device.as_ptr()).device).ibdev_path).cast()) };
    let folder = Path::new(OsStr::from_bytes(path.to_bytes())).join("device/net").join(interface);
    fs::read_to_string(folder.join("dev_port")).ok()?.trim().parse::<u8>().ok()?.checked_add(1)
}
