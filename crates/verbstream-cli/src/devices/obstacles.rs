//! What stands between this process and RDMA, each with the command that mends it.

use std::fs;

use rustix::fs::{Access, access};
use rustix::thread::{CapabilitySet, capabilities};
use serde::Serialize;
use verbstream_verbs::{CmChannel, Error, ErrorKind, LockBudget};

/// What the defaults are made to fit.
const USUAL_LOCKED_MEMORY: usize = 8 << 20;
const INSTALL: &str =
    "sudo apt install librdmacm1 ibverbs-providers   (Fedora: sudo dnf install librdmacm)";
const LOAD_MODULES: &str =
    "sudo modprobe -a ib_uverbs rdma_ucm   (in a container: --device /dev/infiniband)";
const ALLOW: &str = "sudo chmod a+rw /dev/infiniband/uverbs* /dev/infiniband/rdma_cm";

#[derive(Debug, Serialize)]
pub(super) struct Obstacle {
    /// For programs to match on.
    kind: &'static str,
    pub(super) cause: String,
    pub(super) remedy: String,
}

fn obstacle(kind: &'static str, cause: impl ToString, remedy: impl ToString) -> Obstacle {
    Obstacle { kind, cause: cause.to_string(), remedy: remedy.to_string() }
}

/// An error's text without the remedy that follows it.
fn cause(error: &Error) -> String {
    error.to_string().split("; ").next().unwrap_or_default().to_owned()
}

fn entries(folder: &str) -> Vec<fs::DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten().collect()
}

pub(super) fn in_discovery(names: &Result<Vec<String>, Error>) -> Vec<Obstacle> {
    let manager = CmChannel::new().err();
    let errors = || names.as_ref().err().into_iter().chain(&manager);
    let missing = errors().find(|error| error.kind() == ErrorKind::LibraryMissing);
    let mut found =
        Vec::from_iter(missing.map(|error| obstacle("library_missing", cause(error), INSTALL)));

    let nodes = entries("/dev/infiniband");
    let is_closed = |node: &fs::DirEntry| {
        let name = node.file_name().to_string_lossy().into_owned();
        (name.starts_with("uverbs") || name == "rdma_cm")
            && access(node.path(), Access::READ_OK | Access::WRITE_OK).is_err()
    };
    found.extend(if entries("/sys/class/infiniband").is_empty() {
        let remedy = "sudo modprobe rdma_rxe && sudo rdma link add rxe0 type rxe netdev INTERFACE   (a software device)";
        Some(obstacle("no_device", "the kernel has no RDMA device", remedy))
    } else if nodes.is_empty() {
        Some(obstacle("no_device", "the kernel has a device, but /dev/infiniband is empty", LOAD_MODULES))
    } else if nodes.iter().any(is_closed) {
        Some(obstacle("permissions", "this user may not open the files in /dev/infiniband", ALLOW))
    } else if missing.is_some() {
        None
    } else if !names.as_ref().is_ok_and(|names| !names.is_empty()) {
        Some(obstacle("library_missing", "libibverbs has no provider for the kernel's devices", INSTALL))
    } else {
        manager.as_ref().map(|error| obstacle("no_device", cause(error), LOAD_MODULES))
    });
    found
}

pub(super) fn in_opening(name: &str, error: &Error) -> Obstacle {
    match error.kind() {
        ErrorKind::PermissionDenied => obstacle("permissions", cause(error), ALLOW),
        _ => obstacle(
            "device_failed",
            cause(error),
            format!("sudo dmesg | grep {name}   (for the driver's reason)"),
        ),
    }
}

pub(super) fn no_connections(device: &str) -> Obstacle {
    let cause = format!("{device} has no reliable connections, so rdma:// cannot use it");
    obstacle("no_connections", cause, "use tcp://, or auto://, which falls back to it")
}

pub(super) fn port_down(device: &str, port: u8, interface: Option<&str>) -> Obstacle {
    let remedy = format!(
        "sudo ip link set {} up   (InfiniBand also needs a subnet manager, such as opensm)",
        interface.unwrap_or("INTERFACE")
    );
    obstacle("port_down", format!("port {port} of {device} is down"), remedy)
}

pub(super) fn of_this_process() -> Vec<Obstacle> {
    let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let mut found = Vec::new();
    if let Some(limit) = LockBudget::now().room().filter(|&limit| limit < USUAL_LOCKED_MEMORY) {
        let cause =
            format!("only {} KiB may be locked, and one connection takes 1,500 KiB", limit >> 10);
        let remedy = "sudo prlimit --pid $$ --memlock=unlimited   (for good: memlock in /etc/security/limits.conf)";
        found.push(obstacle("locked_memory", cause, remedy));
    }
    if !held.contains(CapabilitySet::NET_RAW) {
        let program = std::env::current_exe().unwrap_or_else(|_| "PROGRAM".into());
        let cause = "without CAP_NET_RAW, udp:// takes the kernel's path; nothing else needs it";
        found.push(obstacle(
            "no_cap_net_raw",
            cause,
            format!("sudo setcap cap_net_raw+ep {}", program.display()),
        ));
    }
    found
}
