//! A socket that sends to one address or group.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use socket2::{Domain, Socket, Type};

use super::{Interface, error_queue, option};

/// A socket that is connected to one address, group or broadcast address. Write to it with a
/// [`Writer`](super::Writer).
#[derive(Debug)]
pub struct SendSocket {
    socket: Socket,
    peer: SocketAddr,
}

impl SendSocket {
    /// Connects to `peer`, from `local` and through `interface`, or as the route says. `buffer` is
    /// the size to ask the kernel for. Packets to a group live for `multicast_hops`.
    ///
    /// # Errors
    ///
    /// Those of `bind` and `connect`.
    pub fn connect(
        peer: SocketAddr,
        local: Option<IpAddr>,
        interface: Option<&Interface>,
        buffer: usize,
        multicast_hops: u8,
    ) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(peer), Type::DGRAM.nonblocking(), None)?;
        option::set_buffer(&socket, [libc::SO_SNDBUFFORCE, libc::SO_SNDBUF], buffer)?;
        error_queue::enable(&socket, peer.is_ipv6())?;
        let index = match peer {
            SocketAddr::V4(_) => socket.set_broadcast(true).map(|()| 0)?,
            SocketAddr::V6(peer) => peer.scope_id(),
        };
        let index = interface.map_or(index, Interface::index);
        match peer.ip() {
            IpAddr::V4(group) if group.is_multicast() => {
                socket.set_multicast_ttl_v4(multicast_hops.into())?;
                let any = libc::in_addr { s_addr: 0 };
                let request = libc::ip_mreqn {
                    imr_multiaddr: any,
                    imr_address: any,
                    imr_ifindex: index as _,
                };
                option::set(&socket, libc::IPPROTO_IP, libc::IP_MULTICAST_IF, request)?;
            }
            IpAddr::V6(group) if group.is_multicast() => {
                socket.set_multicast_hops_v6(multicast_hops.into())?;
                socket.set_multicast_if_v6(index)?;
            }
            _ if interface.is_some() => {
                socket.bind_device(interface.map(|interface| interface.name().as_bytes()))?;
            }
            _ => {}
        }
        if let Some(local) = local {
            let mut local = SocketAddr::new(local, 0);
            if let SocketAddr::V6(local) = &mut local {
                local.set_scope_id(index);
            }
            socket.bind(&local.into())?;
        }
        socket.connect(&peer.into())?;
        Ok(Self { socket, peer })
    }

    /// The longest payload of a packet: what the IP length field leaves.
    pub fn max_payload(&self) -> usize {
        if self.peer.is_ipv4() { 65_507 } else { 65_527 }
    }

    /// Where it sends to.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// How many ICMP errors have come since the last call.
    pub(super) fn take_icmp_errors(&self) -> u64 {
        error_queue::take_icmp_errors(&self.socket)
    }

    /// Fails if this machine has no way to the peer any more. Connecting again looks it up.
    pub(super) fn check_route(&self) -> io::Result<()> {
        self.socket.connect(&self.peer.into())
    }

    /// Whether the kernel can cut one write into packets (GSO). One that cannot, before Linux 4.18,
    /// would ignore the request and send them as one.
    pub(super) fn can_segment(&self) -> bool {
        option::set(&self.socket, libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok()
    }
}

impl AsFd for SendSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
