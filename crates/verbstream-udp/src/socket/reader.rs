//! `recvmmsg`, and what the kernel says about each arrival.
#![allow(unsafe_code)]

use std::io::{self, IoSliceMut};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, SystemTime};
use std::{fmt, mem, ptr};

use super::{RecvSocket, address};

/// No packet is longer, nor any that the kernel has joined.
pub const MAX_ARRIVAL_LEN: usize = 1 << 16;

/// One packet, or several of one flow that the kernel has joined end to end.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Arrival {
    /// The bytes of all the payloads, even if the buffers held fewer.
    pub len: usize,
    /// The length of each payload but the last, which may be shorter.
    pub segment_len: usize,
    /// The sender.
    pub source: Option<SocketAddr>,
    /// The address or group that it was sent to.
    pub destination: SocketAddr,
    /// When the kernel took it in.
    pub timestamp: Option<SystemTime>,
}

/// What the kernel writes besides the payload.
#[repr(C)]
struct Envelope {
    /// Room for a time, a segment length and an IPv6 destination, each with its header.
    control: [u64; 12],
    source: libc::sockaddr_in6,
}

/// The headers of a read of many arrivals, allocated once.
pub struct Reader {
    headers: Box<[libc::mmsghdr]>,
    envelopes: Box<[Envelope]>,
}

// SAFETY: the pointers in the headers are set anew by each read, and used only during it.
unsafe impl Send for Reader {}

impl Reader {
    /// A reader of up to `most` arrivals at a time.
    pub fn new(most: usize) -> Self {
        // SAFETY: both are made of integers and raw pointers, for which zeros are valid.
        let (headers, envelopes): (Vec<_>, Vec<_>) =
            (0..most).map(|_| unsafe { mem::zeroed::<(libc::mmsghdr, Envelope)>() }).unzip();
        Self { headers: headers.into(), envelopes: envelopes.into() }
    }

    /// Scatters one arrival over each `parts` of the `buffers`, and describes those that came.
    /// Fewer than there was room for means that the socket was seen empty.
    ///
    /// # Panics
    ///
    /// If `parts` is 0.
    pub fn read<'a>(
        &'a mut self,
        socket: &RecvSocket,
        buffers: &mut [IoSliceMut<'_>],
        parts: usize,
    ) -> io::Result<impl ExactSizeIterator<Item = Arrival> + use<'a>> {
        let places = self.headers.iter_mut().zip(&mut self.envelopes);
        let mut offered = 0;
        for ((header, envelope), buffers) in places.zip(buffers.chunks_exact_mut(parts)) {
            let header = &mut header.msg_hdr;
            header.msg_name = (&raw mut envelope.source).cast();
            header.msg_namelen = size_of_val(&envelope.source) as _;
            header.msg_control = envelope.control.as_mut_ptr().cast();
            header.msg_controllen = size_of_val(&envelope.control) as _;
            // An `IoSliceMut` is an `iovec`.
            header.msg_iov = buffers.as_mut_ptr().cast();
            header.msg_iovlen = parts as _;
            offered += 1;
        }
        let (fd, headers) = (socket.as_fd().as_raw_fd(), self.headers.as_mut_ptr());
        // SAFETY: that many headers point to envelopes and buffers, all borrowed for this call.
        let count =
            unsafe { libc::recvmmsg(fd, headers, offered, libc::MSG_TRUNC as _, ptr::null_mut()) };
        let count = usize::try_from(count).or_else(|_| match io::Error::last_os_error() {
            error if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
            error => Err(error),
        })?;
        let local = socket.local_addr();
        let filled = self.headers[..count].iter().zip(&self.envelopes);
        Ok(filled.map(move |(header, envelope)| envelope.open(header, local)))
    }
}

impl Envelope {
    #[inline]
    fn open(&self, header: &libc::mmsghdr, local: SocketAddr) -> Arrival {
        let len = header.msg_len as usize;
        // SAFETY: the field is initialised, and long enough for either IP version.
        let source = unsafe { address::read((&raw const self.source).cast()) };
        let mut arrival =
            Arrival { len, segment_len: len, source, destination: local, timestamp: None };
        let mut header = header.msg_hdr;
        header.msg_control = self.control.as_ptr().cast_mut().cast();
        // SAFETY: the kernel wrote whole control messages, as far as `header` says, and the level
        // and type of each tell what its data is.
        unsafe {
            let mut next = libc::CMSG_FIRSTHDR(&header);
            while let Some(control) = next.as_ref() {
                let data = libc::CMSG_DATA(next);
                match (control.cmsg_level, control.cmsg_type) {
                    (libc::SOL_SOCKET, libc::SCM_TIMESTAMPNS) => {
                        arrival.timestamp = time(data.cast::<libc::timespec>().read_unaligned());
                    }
                    (libc::SOL_UDP, libc::UDP_GRO) => {
                        let each = data.cast::<libc::c_int>().read_unaligned() as usize;
                        arrival.segment_len = each.max(1).min(len);
                    }
                    (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                        let info = data.cast::<libc::in_pktinfo>().read_unaligned();
                        let ip = Ipv4Addr::from(info.ipi_addr.s_addr.to_ne_bytes());
                        arrival.destination.set_ip(ip.into());
                    }
                    (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                        let info = data.cast::<libc::in6_pktinfo>().read_unaligned();
                        let ip = Ipv6Addr::from(info.ipi6_addr.s6_addr);
                        let scope = if ip.is_unicast_link_local() { info.ipi6_ifindex } else { 0 };
                        arrival.destination = SocketAddrV6::new(ip, local.port(), 0, scope).into();
                    }
                    _ => {}
                }
                next = libc::CMSG_NXTHDR(&header, next);
            }
        }
        arrival
    }
}

#[inline]
fn time(time: libc::timespec) -> Option<SystemTime> {
    let since = Duration::new(time.tv_sec.try_into().ok()?, time.tv_nsec.try_into().ok()?);
    SystemTime::UNIX_EPOCH.checked_add(since)
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").field("most", &self.headers.len()).finish_non_exhaustive()
    }
}
