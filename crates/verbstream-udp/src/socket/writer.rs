//! `sendmmsg`, with packets of one length joined for the kernel to cut (GSO).
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::{fmt, io, mem};

use super::SendSocket;

/// What every kernel with GSO takes in one write.
const MAX_SEGMENTS: usize = 64;
/// The writes of one system call, which bounds how long it takes. A guess.
const MAX_TRAINS: usize = 64;

/// The packets that a [`Writer`] knows to be lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Losses {
    /// Packets that this machine refused to send, for its firewall or a full queue.
    pub dropped: u64,
    /// ICMP errors about earlier packets. Hosts limit how many they send.
    pub rejected: u64,
}

/// Payloads of one length, which are one write.
#[derive(Clone, Copy)]
struct Train {
    len: usize,
    count: usize,
    /// How many of the pieces are its own. Payloads that lie end to end are one piece.
    pieces: usize,
}

/// The control message that asks for segments.
#[repr(C)]
struct Segmentation {
    header: libc::cmsghdr,
    len: u16,
}

/// Sends many packets to a system call, and allocates nothing to do so.
pub struct Writer {
    socket: SendSocket,
    /// Longer payloads are not joined. It falls when the kernel refuses some.
    max_segment_len: usize,
    /// So many more payloads leave one by one, for a firewall to judge each.
    unjoined: usize,
    /// The last write failed in a way that an ICMP error may have caused.
    is_retrying: bool,
    losses: Losses,
    trains: Vec<Train>,
    pieces: Vec<libc::iovec>,
    headers: Vec<libc::mmsghdr>,
    controls: Vec<Segmentation>,
}

// SAFETY: the pointers are set anew by each write, and used only during it.
unsafe impl Send for Writer {}

impl Writer {
    /// A writer to `socket`, which uses GSO if `segment` is set and the kernel can.
    pub fn new(socket: SendSocket, segment: bool) -> Self {
        Self {
            max_segment_len: if segment && socket.can_segment() { usize::MAX } else { 0 },
            socket,
            unjoined: 0,
            is_retrying: false,
            losses: Losses::default(),
            trains: Vec::with_capacity(MAX_TRAINS),
            pieces: Vec::with_capacity(MAX_TRAINS * MAX_SEGMENTS),
            headers: Vec::with_capacity(MAX_TRAINS),
            controls: Vec::with_capacity(MAX_TRAINS),
        }
    }

    /// The socket, to wait on.
    pub fn socket(&self) -> &SendSocket {
        &self.socket
    }

    /// The running totals.
    pub fn losses(&self) -> Losses {
        self.losses
    }

    /// Whether an ICMP error has come and was not counted yet. It is now.
    pub fn take_rejection(&mut self) -> bool {
        let errors = self.socket.take_icmp_errors();
        self.losses.rejected += errors;
        errors > 0
    }

    /// Sends each of the first `payloads` as a packet, and says how many it is done with. One that
    /// this machine refuses is among those, and is counted in the [losses](Self::losses).
    ///
    /// It sends none, and should be called again, after the kernel has refused GSO or has passed on
    /// an ICMP error about an earlier packet.
    ///
    /// # Errors
    ///
    /// `WouldBlock` if the socket's buffer is full, and those of `sendmmsg` that no later packet
    /// would escape, such as a lost route.
    pub fn write<'a>(&mut self, payloads: impl Iterator<Item = &'a [u8]>) -> io::Result<usize> {
        self.gather(payloads);
        self.describe();
        let (fd, count) = (self.socket.as_fd().as_raw_fd(), self.headers.len() as _);
        // SAFETY: the headers point to pieces and controls that have not moved since, and the pieces
        // to payloads that outlive this call, which only reads them.
        let sent = unsafe { libc::sendmmsg(fd, self.headers.as_mut_ptr(), count, 0) };
        let was_retrying = mem::take(&mut self.is_retrying);
        let Ok(sent) = usize::try_from(sent) else {
            return self.recover(io::Error::last_os_error(), was_retrying);
        };
        // The call hides the error that stopped it.
        if sent < self.trains.len() {
            self.take_rejection();
        }
        let packets = self.trains[..sent].iter().map(|train| train.count).sum();
        self.unjoined = self.unjoined.saturating_sub(packets);
        Ok(packets)
    }

    /// The first train was not sent. Says how many payloads are given up.
    #[cold]
    fn recover(&mut self, error: io::Error, was_retrying: bool) -> io::Result<usize> {
        use libc::{
            EACCES, ECONNREFUSED, EHOSTDOWN, EHOSTUNREACH, ENETUNREACH, ENONET, EOPNOTSUPP,
        };
        use libc::{EINTR, EINVAL, EIO, EMSGSIZE, ENOBUFS, ENOMEM, ENOPROTOOPT, EPERM, EPROTO};

        let code = error.raw_os_error().unwrap_or(0);
        let may_be_icmp = matches!(
            code,
            EACCES
                | ECONNREFUSED
                | EHOSTDOWN
                | EHOSTUNREACH
                | EMSGSIZE
                | ENETUNREACH
                | ENONET
                | ENOPROTOOPT
                | EOPNOTSUPP
                | EPROTO
        );
        // An ICMP error fails the next write, whatever that holds. It may have been counted already.
        let is_rejected = self.take_rejection();
        if may_be_icmp && (is_rejected || !was_retrying) {
            self.is_retrying = !is_rejected;
            return Ok(0);
        }
        match (code, self.trains.first().filter(|train| train.count > 1)) {
            (EINTR, _) => {}
            // Segments cannot be fragmented, so they must fit the MTU.
            (EINVAL | EMSGSIZE, Some(train)) => self.max_segment_len = train.len - 1,
            // The route cannot make their checksums.
            (EIO, Some(_)) => self.max_segment_len = 0,
            (EPERM | ENOBUFS | ENOMEM, Some(train)) => self.unjoined = train.count,
            (EPERM | ENOBUFS | ENOMEM, None) => return Ok(self.drop_one()),
            _ if may_be_icmp => return self.socket.check_route().map(|()| self.drop_one()),
            _ => return Err(error),
        }
        Ok(0)
    }

    fn drop_one(&mut self) -> usize {
        self.losses.dropped += 1;
        self.unjoined = self.unjoined.saturating_sub(1);
        1
    }

    fn gather<'a>(&mut self, payloads: impl Iterator<Item = &'a [u8]>) {
        self.trains.clear();
        self.pieces.clear();
        let max_payload = self.socket.max_payload();
        let max_segment_len = if self.unjoined > 0 { 0 } else { self.max_segment_len };
        for payload in payloads {
            let len = payload.len();
            let piece = libc::iovec { iov_base: payload.as_ptr().cast_mut().cast(), iov_len: len };
            let takes_it = |train: &&mut Train| {
                train.len == len
                    && (1..=max_segment_len).contains(&len)
                    && train.count < MAX_SEGMENTS
                    && (train.count + 1) * len <= max_payload
            };
            if let Some(train) = self.trains.last_mut().filter(takes_it) {
                train.count += 1;
                match self.pieces.last_mut() {
                    Some(last)
                        if last.iov_base.wrapping_byte_add(last.iov_len) == piece.iov_base =>
                    {
                        last.iov_len += len;
                    }
                    _ => {
                        train.pieces += 1;
                        self.pieces.push(piece);
                    }
                }
            } else if self.trains.len() < MAX_TRAINS {
                self.trains.push(Train { len, count: 1, pieces: 1 });
                self.pieces.push(piece);
            } else {
                break;
            }
        }
    }

    /// Makes a header for each train.
    fn describe(&mut self) {
        self.controls.clear();
        self.controls.extend(self.trains.iter().map(|train| Segmentation::new(train.len)));
        self.headers.clear();
        let mut pieces = self.pieces.as_mut_ptr();
        for (train, control) in self.trains.iter().zip(&mut self.controls) {
            // SAFETY: it is made of integers and raw pointers, for which zeros are valid.
            let mut header: libc::mmsghdr = unsafe { mem::zeroed() };
            header.msg_hdr.msg_iov = pieces;
            header.msg_hdr.msg_iovlen = train.pieces as _;
            pieces = pieces.wrapping_add(train.pieces);
            if train.count > 1 {
                header.msg_hdr.msg_control = std::ptr::from_mut(control).cast();
                header.msg_hdr.msg_controllen = size_of::<Segmentation>() as _;
            }
            self.headers.push(header);
        }
    }
}

impl Segmentation {
    fn new(len: usize) -> Self {
        // SAFETY: it is made of integers, for which zeros are valid.
        let mut header: libc::cmsghdr = unsafe { mem::zeroed() };
        header.cmsg_len = (mem::offset_of!(Self, len) + size_of::<u16>()) as _;
        header.cmsg_level = libc::SOL_UDP;
        header.cmsg_type = libc::UDP_SEGMENT;
        Self { header, len: len as u16 }
    }
}

impl fmt::Debug for Writer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Writer").field("socket", &self.socket).finish_non_exhaustive()
    }
}
