//! The lab: its devices and addresses, and changes to it.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::process::Command;

use verbstream_verbs::{CmChannel, CmId, Transport};

/// On the client's device.
pub const CLIENT_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 1);
/// On the server's device.
pub const SERVER_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 2);

/// The address on the client's device: the lab's, or on a real card `CARD_CLIENT_IP`.
pub fn client_ip() -> Ipv4Addr {
    card_ip("CARD_CLIENT_IP").unwrap_or(Ipv4Addr::new(192, 0, 2, 1))
}

/// The address on the server's device: the lab's, or on a real card `CARD_SERVER_IP`.
pub fn server_ip() -> Ipv4Addr {
    card_ip("CARD_SERVER_IP").unwrap_or(Ipv4Addr::new(192, 0, 2, 2))
}

fn card_ip(variable: &str) -> Option<Ipv4Addr> {
    let text = std::env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} is {text:?}; give an IPv4 address")))
}

/// The name of the card that has the address in `variable`, and whether it is iWARP.
fn card(variable: &str) -> Option<(&'static str, bool)> {
    let ip = card_ip(variable)?;
    let id = CmId::new(&CmChannel::new().unwrap()).unwrap();
    let device = id.bind((ip, 0).into()).and_then(|()| id.device()).unwrap();
    Some((device.name().to_owned().leak(), device.transport() == Transport::Iwarp))
}

/// The kernel driver behind the lab's devices: `rxe` for Soft-RoCE, or `siw` for Soft-iWARP.
pub fn driver() -> &'static str {
    if is_iwarp() { "siw" } else { "rxe" }
}

/// Whether the devices are iWARP, for a test that expects another outcome there.
pub fn is_iwarp() -> bool {
    card("CARD_SERVER_IP").map_or_else(|| Path::new("/sys/module/siw").exists(), |card| card.1)
}

/// The name of the device that has [`client_ip`].
pub fn client_device() -> &'static str {
    card("CARD_CLIENT_IP").map_or(if is_iwarp() { "siw0" } else { "rxe0" }, |card| card.0)
}

/// The name of the device that has [`server_ip`].
pub fn server_device() -> &'static str {
    card("CARD_SERVER_IP").map_or(if is_iwarp() { "siw1" } else { "rxe1" }, |card| card.0)
}

/// Whether this is the lab's guest.
pub fn is_inside() -> bool {
    ["lab0", "lab1"].iter().all(|name| Path::new("/sys/class/net").join(name).exists())
}

/// Runs a shell script that changes the guest. Anywhere else it fails, and changes nothing.
pub fn configure(script: &str) {
    assert!(is_inside(), "this test changes the machine's network, so run it with lab/test");
    let status = Command::new("sh").args(["-ec", script]).status().unwrap();
    assert!(status.success(), "`{script}` gave {status}");
}
