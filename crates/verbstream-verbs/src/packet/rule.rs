//! Which frames a flow takes, and the form in which a device is told.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::{Error, Result, sys};

const ETHER_TYPE_IPV4: u16 = 0x0800;
const ETHER_TYPE_IPV6: u16 = 0x86dd;

/// The UDP packets to one address and port, under any VLAN tag or none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowRule {
    destination: SocketAddr,
    source: Option<IpAddr>,
}

impl FlowRule {
    /// Packets to `destination`, which is an address of the port's interface or a multicast group.
    /// A rule joins no group: for a switch to forward one, join it on an ordinary socket.
    pub fn udp(destination: SocketAddr) -> Self {
        Self { destination, source: None }
    }

    /// Only those from `source`, which is of the same IP version.
    #[must_use]
    pub fn source(mut self, source: IpAddr) -> Self {
        self.source = Some(source);
        self
    }

    /// `mac` is the hardware address of the interface on `port`.
    pub(crate) fn encode(&self, port: u8, mac: [u8; 6]) -> Result<Encoded> {
        if self.destination.ip().is_unspecified() || self.destination.port() == 0 {
            let text = format!("cannot steer {self} by an exact rule; name an address and a port");
            return Err(Error::invalid(text));
        }
        let (to, mac) = (self.destination.port(), group_mac(self.destination.ip()).unwrap_or(mac));
        let v4 = |ip, source| Rule::new(port, ethernet(mac, ETHER_TYPE_IPV4), ipv4(ip, source), to);
        let v6 = |ip, source| Rule::new(port, ethernet(mac, ETHER_TYPE_IPV6), ipv6(ip, source), to);
        match (self.destination.ip(), self.source) {
            (IpAddr::V4(ip), None) => Ok(Encoded::V4(v4(ip, None))),
            (IpAddr::V4(ip), Some(IpAddr::V4(source))) => Ok(Encoded::V4(v4(ip, Some(source)))),
            (IpAddr::V6(ip), None) => Ok(Encoded::V6(v6(ip, None))),
            (IpAddr::V6(ip), Some(IpAddr::V6(source))) => Ok(Encoded::V6(v6(ip, Some(source)))),
            _ => Err(Error::invalid(format!("cannot steer {self}; use one IP version for both"))),
        }
    }
}

impl fmt::Display for FlowRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UDP to {}", self.destination)?;
        self.source.map_or(Ok(()), |source| write!(f, " from {source}"))
    }
}

pub(crate) enum Encoded {
    V4(Rule<sys::ibv_flow_spec_ipv4>),
    V6(Rule<sys::ibv_flow_spec_ipv6>),
}

impl Encoded {
    /// The header, through which the specifications behind it may be read too.
    pub(crate) fn as_mut_ptr(&mut self) -> *mut sys::ibv_flow_attr {
        match self {
            Self::V4(rule) => (&raw mut *rule).cast(),
            Self::V6(rule) => {
                clear_padding(&mut rule.ip.val);
                clear_padding(&mut rule.ip.mask);
                (&raw mut *rule).cast()
            }
        }
    }
}

/// The byte after the last field is copied to the kernel, which refuses a mask that sets it. A move
/// may have left anything there.
#[allow(unsafe_code)]
fn clear_padding(filter: &mut sys::ibv_flow_ipv6_filter) {
    let end = std::mem::offset_of!(sys::ibv_flow_ipv6_filter, hop_limit) + 1;
    let len = size_of_val(filter) - end;
    // SAFETY: those bytes are inside the filter, and belong to no field.
    unsafe { (&raw mut *filter).cast::<u8>().add(end).write_bytes(0, len) };
}

/// Every part is a multiple of its alignment of four, so they lie back to back as they must.
#[repr(C)]
pub(crate) struct Rule<Ip> {
    attr: sys::ibv_flow_attr,
    ethernet: sys::ibv_flow_spec_eth,
    ip: Ip,
    udp: sys::ibv_flow_spec_tcp_udp,
}

impl<Ip> Rule<Ip> {
    fn new(port: u8, ethernet: sys::ibv_flow_spec_eth, ip: Ip, udp_port: u16) -> Self {
        let attr = sys::ibv_flow_attr {
            type_: sys::IBV_FLOW_ATTR_NORMAL,
            size: size_of::<Self>() as u16,
            num_of_specs: 3,
            port,
            ..Default::default()
        };
        let filter = |dst_port| sys::ibv_flow_tcp_udp_filter { dst_port, src_port: 0 };
        let udp = sys::ibv_flow_spec_tcp_udp {
            type_: sys::IBV_FLOW_SPEC_UDP,
            size: size_of::<sys::ibv_flow_spec_tcp_udp>() as u16,
            val: filter(udp_port.to_be()),
            mask: filter(u16::MAX),
        };
        Self { attr, ethernet, ip, udp }
    }
}

/// A ConnectX-3 takes no rule without the destination's hardware address.
fn ethernet(mac: [u8; 6], ether_type: u16) -> sys::ibv_flow_spec_eth {
    let filter = |dst_mac, ether_type| sys::ibv_flow_eth_filter {
        dst_mac,
        ether_type,
        ..Default::default()
    };
    sys::ibv_flow_spec_eth {
        type_: sys::IBV_FLOW_SPEC_ETH,
        size: size_of::<sys::ibv_flow_spec_eth>() as u16,
        val: filter(mac, ether_type.to_be()),
        mask: filter([0xff; 6], u16::MAX),
    }
}

fn ipv4(destination: Ipv4Addr, source: Option<Ipv4Addr>) -> sys::ibv_flow_spec_ipv4 {
    let filter = |destination: Ipv4Addr, source: Option<Ipv4Addr>| sys::ibv_flow_ipv4_filter {
        dst_ip: destination.to_bits().to_be(),
        src_ip: source.map_or(0, |source| source.to_bits().to_be()),
    };
    let all = Ipv4Addr::from_bits(u32::MAX);
    sys::ibv_flow_spec_ipv4 {
        type_: sys::IBV_FLOW_SPEC_IPV4,
        size: size_of::<sys::ibv_flow_spec_ipv4>() as u16,
        val: filter(destination, source),
        mask: filter(all, source.and(Some(all))),
    }
}

fn ipv6(destination: Ipv6Addr, source: Option<Ipv6Addr>) -> sys::ibv_flow_spec_ipv6 {
    let filter = |destination: Ipv6Addr, source: Option<Ipv6Addr>| sys::ibv_flow_ipv6_filter {
        dst_ip: destination.octets(),
        src_ip: source.map_or([0; 16], |source| source.octets()),
        ..Default::default()
    };
    let all = Ipv6Addr::from_bits(u128::MAX);
    sys::ibv_flow_spec_ipv6 {
        type_: sys::IBV_FLOW_SPEC_IPV6,
        size: size_of::<sys::ibv_flow_spec_ipv6>() as u16,
        val: filter(destination, source),
        mask: filter(all, source.and(Some(all))),
    }
}

/// The hardware address that frames for `ip` go to, if it is a multicast group.
fn group_mac(ip: IpAddr) -> Option<[u8; 6]> {
    ip.is_multicast().then(|| match ip {
        IpAddr::V4(ip) => {
            let [_, a, b, c] = ip.octets();
            [0x01, 0x00, 0x5e, a & 0x7f, b, c]
        }
        IpAddr::V6(ip) => {
            let [.., a, b, c, d] = ip.octets();
            [0x33, 0x33, a, b, c, d]
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_has_the_hardware_address_of_its_low_bits() {
        let mac = |ip: &str| group_mac(ip.parse().unwrap());
        assert_eq!(mac("239.129.2.3"), Some([0x01, 0x00, 0x5e, 1, 2, 3]));
        assert_eq!(mac("ff15::aa:8102:304"), Some([0x33, 0x33, 0x81, 2, 3, 4]));
        assert_eq!(mac("192.0.2.1"), None);
    }

    #[test]
    fn a_rule_that_cannot_be_exact_is_refused() {
        let udp = |to: &str| FlowRule::udp(to.parse().unwrap());
        let refusal = |rule: FlowRule| rule.encode(1, [2; 6]).err().unwrap().to_string();
        assert!(refusal(udp("0.0.0.0:9")).contains("name an address and a port"));
        assert!(refusal(udp("192.0.2.1:0")).contains("name an address and a port"));
        let mixed = udp("232.1.1.1:9").source(Ipv6Addr::LOCALHOST.into());
        assert!(refusal(mixed).contains("232.1.1.1:9 from ::1; use one IP version"));
    }
}
