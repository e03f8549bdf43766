//! `verbstream devices`.

mod abilities;
mod obstacles;

use std::net::IpAddr;
use std::{fmt, fs};

use anyhow::Result;
use clap::Args;
use serde::Serialize;
use verbstream_verbs::{Device, Gid, GidKind, Transport};

use crate::report::Format;
pub(crate) use abilities::Abilities;
use obstacles::Obstacle;

/// List RDMA devices, and diagnose setup problems
///
/// The exit status is 0 even if it finds problems. shm://, tcp://, udp:// and pcap:// need no device.
#[derive(Args, Debug)]
pub(crate) struct Devices {
    #[command(flatten)]
    format: Format,
}

#[derive(Debug, Default, Serialize)]
struct MachineReport {
    devices: Vec<DeviceReport>,
    problems: Vec<Obstacle>,
}

#[derive(Debug, Serialize)]
struct DeviceReport {
    name: String,
    transport: &'static str,
    abilities: Option<Abilities>,
    ports: Vec<PortReport>,
}

#[derive(Debug, Serialize)]
struct PortReport {
    number: u8,
    state: &'static str,
    mtu: u32,
    lid: u16,
    gids: Vec<GidReport>,
}

#[derive(Debug, Serialize)]
struct GidReport {
    index: u8,
    address: IpAddr,
    kind: &'static str,
    interface: Option<String>,
}

impl Devices {
    pub(crate) fn run(self) -> Result<()> {
        let mut report = MachineReport::default();
        let names = Device::names();
        report.problems.extend(obstacles::in_discovery(&names));
        for name in names.unwrap_or_default() {
            match describe(&name) {
                Ok(device) => report.devices.push(device),
                Err(error) => report.problems.push(obstacles::in_opening(&name, &error)),
            }
        }
        for device in &report.devices {
            if device.abilities.is_some_and(|abilities| !abilities.connections) {
                report.problems.push(obstacles::no_connections(&device.name));
            }
            for port in device.ports.iter().filter(|port| port.state != ACTIVE) {
                let interface = port.gids.iter().find_map(|gid| gid.interface.as_deref());
                report.problems.push(obstacles::port_down(&device.name, port.number, interface));
            }
        }
        report.problems.extend(obstacles::of_this_process());
        self.format.print(&report)
    }
}

const ACTIVE: &str = "active";

fn describe(name: &str) -> verbstream_verbs::Result<DeviceReport> {
    let device = Device::open(name)?;
    let ports = (1..=device.limits()?.ports).map(|number| {
        let port = device.port(number)?;
        let state = if port.is_active { ACTIVE } else { "down" };
        let gids = device.gid_table(number).iter().map(describe_gid).collect();
        Ok(PortReport { number, state, mtu: port.mtu, lid: port.lid, gids })
    });
    let transport = match device.transport() {
        Transport::InfiniBand => "InfiniBand or RoCE",
        Transport::Iwarp => "iWARP",
        _ => "other",
    };
    Ok(DeviceReport {
        name: name.to_owned(),
        transport,
        abilities: Abilities::of(&device),
        ports: ports.collect::<verbstream_verbs::Result<_>>()?,
    })
}

fn describe_gid(gid: &Gid) -> GidReport {
    let kind = match gid.kind {
        GidKind::RoceV1 => "RoCE v1",
        GidKind::RoceV2 => "RoCE v2",
        _ => "InfiniBand",
    };
    let (address, interface) = (gid.address.to_canonical(), gid.interface.and_then(interface_name));
    GidReport { index: gid.index, address, kind, interface }
}

fn interface_name(index: u32) -> Option<String> {
    let has_index = |entry: &fs::DirEntry| {
        fs::read_to_string(entry.path().join("ifindex"))
            .is_ok_and(|text| text.trim().parse() == Ok(index))
    };
    fs::read_dir("/sys/class/net").ok()?.flatten().find(has_index)?.file_name().into_string().ok()
}

impl fmt::Display for MachineReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.devices.is_empty() {
            writeln!(f, "No RDMA device can be used. shm://, udp:// and pcap:// need none.")?;
        }
        for DeviceReport { name, transport, abilities, ports } in &self.devices {
            writeln!(f, "{name} ({transport})")?;
            abilities.iter().try_for_each(|abilities| writeln!(f, "  {abilities}"))?;
            for PortReport { number, state, mtu, lid, gids } in ports {
                writeln!(f, "  port {number}: {state}, MTU {mtu}, LID {lid}")?;
                for GidReport { index, address, kind, interface } in gids {
                    writeln!(
                        f,
                        "    GID {index}: {address:28} {kind:10} {}",
                        interface.as_deref().unwrap_or_default()
                    )?;
                }
            }
        }
        self.problems.iter().try_for_each(|Obstacle { cause, remedy, .. }| {
            writeln!(f, "\n{cause}\n  mend it: {remedy}")
        })
    }
}
