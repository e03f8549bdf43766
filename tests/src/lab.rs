//! The Soft-RoCE lab: its addresses, and changes to it.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::process::Command;

/// On rxe0.
pub const CLIENT: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
/// On rxe1.
pub const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
/// On rxe0.
pub const CLIENT_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 1);
/// On rxe1.
pub const SERVER_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 2);

/// Runs a shell script that changes the guest. Anywhere else it fails, and changes nothing.
pub fn configure(script: &str) {
    let in_lab =
        ["lab0", "lab1"].iter().all(|name| Path::new("/sys/class/net").join(name).exists());
    assert!(in_lab, "this test changes the machine's network, so run it with lab/test");
    let status = Command::new("sh").args(["-ec", script]).status().unwrap();
    assert!(status.success(), "`{script}` gave {status}");
}
