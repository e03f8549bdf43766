//! The lab: its devices and addresses, and changes to it.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::process::Command;

/// On the client's device.
pub const CLIENT: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
/// On the server's device.
pub const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
/// On the client's device.
pub const CLIENT_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 1);
/// On the server's device.
pub const SERVER_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 2);

/// The kernel driver behind the lab's devices: `rxe` for Soft-RoCE, or `siw` for Soft-iWARP.
pub fn driver() -> &'static str {
    if is_iwarp() { "siw" } else { "rxe" }
}

/// Whether the devices are Soft-iWARP, for a test that expects another outcome there.
pub fn is_iwarp() -> bool {
    Path::new("/sys/module/siw").exists()
}

/// The name of the device that has [`CLIENT`].
pub fn client_device() -> &'static str {
    if is_iwarp() { "siw0" } else { "rxe0" }
}

/// The name of the device that has [`SERVER`].
pub fn server_device() -> &'static str {
    if is_iwarp() { "siw1" } else { "rxe1" }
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
