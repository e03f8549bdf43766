//! Joining and leaving multicast groups.

#![allow(unsafe_code)]

use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;

use crate::cm::{OwnedId, SocketAddress};
use crate::raw::control::OwnedQueuePair;
use crate::{CmId, Destination, Error, ErrorKind, Result, sys};

/// The kernel's own `ENOTSUPP`, with which rdma_cm refuses IPv6 groups on RoCE v2.
const KERNEL_NOT_SUPPORTED: i32 = 524;
/// The queue-pair number that stands for every member.
const EVERY_MEMBER: u32 = 0xff_ffff;
/// What rdma_cm gives the groups that it joins.
const HOP_LIMIT: u8 = 64;

/// What a member does in its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Participation {
    /// It gets the group's datagrams, and may send them.
    Full,
    /// It only sends, so the network brings it nothing.
    SendOnly,
}

/// A queue pair's place in a multicast group, from
/// [`DatagramPair::join`](crate::raw::DatagramPair::join). It keeps the queue pair alive, and
/// dropping it leaves the group.
#[derive(Debug)]
pub struct Membership {
    group: IpAddr,
    way: Way,
    queue_pair: Arc<OwnedQueuePair>,
}

#[derive(Debug)]
enum Way {
    ConnectionManager,
    /// A full member is attached to the group, and has a socket that tells the switches so.
    ByHand(Destination, Option<UdpSocket>),
}

impl Membership {
    pub(crate) fn join(
        queue_pair: &Arc<OwnedQueuePair>,
        group: IpAddr,
        participation: Participation,
    ) -> Result<Self> {
        if !group.is_multicast() {
            return Err(Error::invalid(format!(
                "{group} is not a multicast group; use an address in 224.0.0.0/4 or ff00::/8"
            )));
        }
        let way = match (ask_to_join(queue_pair.id()?, group, participation), group) {
            (Ok(()), _) => Way::ConnectionManager,
            (Err(KERNEL_NOT_SUPPORTED), IpAddr::V6(group)) => {
                join_by_hand(queue_pair, group, participation)?
            }
            (Err(errno), _) => return Err(Error::os(format_args!("join {group}"), errno)),
        };
        Ok(Self { group, way, queue_pair: Arc::clone(queue_pair) })
    }

    /// The group, if joining finished at once. Otherwise wait for
    /// [`CmEvent::Joined`](crate::CmEvent::Joined), which has it.
    pub fn destination(&self) -> Option<Destination> {
        match self.way {
            Way::ConnectionManager => None,
            Way::ByHand(destination, _) => Some(destination),
        }
    }
}

fn ask_to_join(id: &OwnedId, group: IpAddr, participation: Participation) -> Result<(), i32> {
    let mut address = SocketAddress::new(SocketAddr::new(group, 0));
    let mut attr = sys::rdma_cm_join_mc_attr_ex {
        comp_mask: sys::RDMA_CM_JOIN_MC_ATTR_ADDRESS | sys::RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
        join_flags: match participation {
            Participation::Full => sys::RDMA_MC_JOIN_FLAG_FULLMEMBER,
            Participation::SendOnly => sys::RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER,
        },
        addr: address.as_mut_ptr(),
    };
    // SAFETY: the id is alive and locked, and the address outlives the call.
    id.call(|library, id| unsafe {
        (library.rdma_join_multicast_ex)(id, &mut attr, std::ptr::null_mut())
    })
}

/// On RoCE v2 an IPv6 group is its own GID, so joining it takes no help from the fabric.
fn join_by_hand(
    queue_pair: &OwnedQueuePair,
    group: Ipv6Addr,
    participation: Participation,
) -> Result<Way> {
    let own = own_gid(queue_pair)?;
    let dgid = sys::ibv_gid { raw: group.octets() };
    let grh = sys::ibv_global_route {
        dgid,
        sgid_index: own.gid_index as u8,
        hop_limit: HOP_LIMIT,
        ..Default::default()
    };
    let path =
        sys::ibv_ah_attr { grh, is_global: 1, port_num: own.port_num as u8, ..Default::default() };
    let destination = Destination { path, qp_num: EVERY_MEMBER, qkey: sys::RDMA_UDP_QKEY };
    if participation == Participation::SendOnly {
        return Ok(Way::ByHand(destination, None));
    }
    let failed = |errno| Error::os(format_args!("join {group}"), errno);
    let socket = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))
        .and_then(|socket| socket.join_multicast_v6(&group, own.ndev_ifindex).map(|()| socket))
        .map_err(|error| failed(error.raw_os_error().unwrap_or(0)))?;
    let attach = queue_pair.domain.device().verbs().ibv_attach_mcast;
    // SAFETY: the queue pair is alive, and the GID outlives the call.
    match unsafe { attach(queue_pair.handle.as_ptr(), &dgid, 0) } {
        0 => Ok(Way::ByHand(destination, Some(socket))),
        errno => Err(failed(errno)),
    }
}

/// The RoCE v2 entry for the IPv6 address that the queue pair's id is bound to.
fn own_gid(queue_pair: &OwnedQueuePair) -> Result<sys::ibv_gid_entry> {
    let id = CmId(Arc::clone(queue_pair.id()?));
    let (device, port) = (queue_pair.domain.device(), id.port()?.number);
    let Some(SocketAddr::V6(local)) = id.local_addr() else {
        return Err(Error::invalid("cannot join an IPv6 group over IPv4; bind to an IPv6 address"));
    };
    if device.verbs().query_gid().is_none() {
        let text =
            "this libibverbs cannot join an IPv6 group on RoCE v2; install rdma-core 32 or later";
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    let mut own = device.gids(port).filter(|entry| {
        // SAFETY: any bytes are a valid array.
        entry.gid_type == sys::IBV_GID_TYPE_ROCE_V2
            && unsafe { entry.gid.raw } == local.ip().octets()
    });
    own.next().ok_or_else(|| Error::os(format_args!("find {}", local.ip()), libc::EADDRNOTAVAIL))
}

impl Drop for Membership {
    fn drop(&mut self) {
        // A queue pair that is still attached cannot be destroyed.
        match &self.way {
            Way::ConnectionManager => {
                let mut group = SocketAddress::new(SocketAddr::new(self.group, 0));
                let Ok(id) = self.queue_pair.id() else { return };
                // SAFETY: the id is alive and locked, and the address outlives the call.
                let _ = id.call(|library, id| unsafe {
                    (library.rdma_leave_multicast)(id, group.as_mut_ptr())
                });
            }
            Way::ByHand(destination, Some(_)) => {
                let detach = self.queue_pair.domain.device().verbs().ibv_detach_mcast;
                // SAFETY: the queue pair is alive, and the GID outlives the call.
                unsafe { detach(self.queue_pair.handle.as_ptr(), &destination.path.grh.dgid, 0) };
            }
            Way::ByHand(_, None) => {}
        }
    }
}
