//! A socket that receives for one address or group.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use socket2::{Domain, Socket, Type};

use super::{Interface, address, option};

/// A socket that is bound to one address, or is a member of one group. Read it with a
/// [`Reader`](super::Reader).
#[derive(Debug)]
pub struct RecvSocket {
    socket: Socket,
    local: SocketAddr,
}

impl RecvSocket {
    /// Binds to `address`, for packets that come in on `interface` or on any. A group is joined,
    /// for packets from `source` or from any, and other sockets may join it on the same port.
    /// They may share a broadcast address too.
    ///
    /// `[::]` takes IPv6 alone, and neither wildcard takes a group's packets. `buffer` is the size
    /// to ask the kernel for.
    ///
    /// # Errors
    ///
    /// Those of `bind`, and `ENODEV` for a group with no interface and no route.
    pub fn bind(
        mut address: SocketAddr,
        source: Option<IpAddr>,
        interface: Option<&Interface>,
        buffer: usize,
    ) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
        let is_group = address.ip().is_multicast();
        let mut index = interface.map_or(0, Interface::index);
        option::set_buffer(&socket, [libc::SO_RCVBUFFORCE, libc::SO_RCVBUF], buffer)?;
        option::set(&socket, libc::SOL_SOCKET, libc::SO_TIMESTAMPNS, 1)?;
        let (level, packet_info) = match &mut address {
            SocketAddr::V4(_) => {
                socket.set_multicast_all_v4(false)?;
                (libc::IPPROTO_IP, libc::IP_PKTINFO)
            }
            SocketAddr::V6(address) => {
                socket.set_only_v6(true)?;
                // Linux has it since 4.20.
                let _ = socket.set_multicast_all_v6(false);
                index = if index == 0 { address.scope_id() } else { index };
                address.set_scope_id(index);
                (libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO)
            }
        };
        if address.ip().is_unspecified() {
            option::set(&socket, level, packet_info, 1)?;
        }
        if let Some(interface) = interface {
            // Before Linux 5.7 this needs a privilege, and a group can do with its membership.
            let bound = socket.bind_device(Some(interface.name().as_bytes()));
            bound.or_else(|error| if is_group { Ok(()) } else { Err(error) })?;
        }
        // With the option set, port 0 could pick a port that another group has.
        let is_shared = is_group || is_broadcast(address);
        socket.set_reuse_address(is_shared && address.port() != 0)?;
        socket.bind(&address.into())?;
        socket.set_reuse_address(is_shared)?;
        if is_group {
            join(&socket, level, address, source, index)?;
        }
        let local = socket.local_addr()?.as_socket().unwrap_or(address);
        Ok(Self { socket, local })
    }

    /// The address or group, with the port that was picked.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// The interface that it is tied to: by its membership of a group, by a link-local address, or
    /// by choice. It hears nothing more once that is removed, even from a new one of the same name.
    pub fn interface(&self) -> Option<Interface> {
        let bound = self.socket.device().ok().flatten();
        if let Some(name) = bound.and_then(|name| String::from_utf8(name).ok()) {
            return Interface::named(&name).ok();
        }
        let level = if self.local.is_ipv4() { libc::IPPROTO_IP } else { libc::IPPROTO_IPV6 };
        let group = self.local.ip().is_multicast().then(|| address::storage(self.local))?;
        Interface::all().find(|each| option::is_member(&self.socket, level, group, each.index()))
    }

    /// Lets the kernel join packets of one flow and length into one arrival (GRO).
    ///
    /// # Errors
    ///
    /// Before Linux 5.0.
    pub fn coalesce(&self) -> io::Result<()> {
        option::set(&self.socket, libc::SOL_UDP, libc::UDP_GRO, 1)
    }

    /// The buffer that the kernel granted, in the unit that it is asked for. The kernel holds twice
    /// as much, its own records included.
    pub fn buffer(&self) -> io::Result<usize> {
        Ok(self.socket.recv_buffer_size()? / 2)
    }

    /// How many arrivals the kernel has dropped at this socket. The count wraps.
    ///
    /// # Errors
    ///
    /// Before Linux 4.12.
    pub fn drops(&self) -> io::Result<u32> {
        option::memory_info(&self.socket, libc::SK_MEMINFO_DROPS)
    }
}

impl AsFd for RecvSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The kernel refuses to connect to one without `SO_BROADCAST`. Connecting sends nothing.
fn is_broadcast(address: SocketAddr) -> bool {
    let connect = || Socket::new(Domain::IPV4, Type::DGRAM, None)?.connect(&address.into());
    let is_refused = || connect().is_err_and(|error| error.raw_os_error() == Some(libc::EACCES));
    matches!(address.ip(), IpAddr::V4(ip) if ip.is_broadcast() || is_refused())
}

fn join(
    socket: &Socket,
    level: libc::c_int,
    group: SocketAddr,
    source: Option<IpAddr>,
    interface: u32,
) -> io::Result<()> {
    let group = address::storage(group);
    let Some(source) = source else {
        let request = libc::group_req { gr_interface: interface, gr_group: group };
        return option::set(socket, level, libc::MCAST_JOIN_GROUP, request);
    };
    let request = libc::group_source_req {
        gsr_interface: interface,
        gsr_group: group,
        gsr_source: address::storage((source, 0).into()),
    };
    option::set(socket, level, libc::MCAST_JOIN_SOURCE_GROUP, request)
}
