//! The socket of `shm://`, for tests that play one end by hand. These calls block.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use rustix::net::{self, RecvAncillaryMessage, RecvFlags, SendAncillaryMessage, SendFlags};

/// The socket behind `shm://NAME`.
pub fn address(addr: &str) -> SocketAddr {
    SocketAddr::from_abstract_name(addr.replace("shm://", "verbstream/")).unwrap()
}

/// Sends `hello` with up to two descriptors.
pub fn send_hello(socket: &UnixStream, hello: &[u8], descriptors: &[BorrowedFd<'_>]) {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut extra = net::SendAncillaryBuffer::new(&mut space);
    extra.push(SendAncillaryMessage::ScmRights(descriptors));
    net::sendmsg(socket, &[IoSlice::new(hello)], &mut extra, SendFlags::empty()).unwrap();
}

/// The other end's hello, and the memory that it receives through.
pub fn receive_hello<const LEN: usize>(socket: &UnixStream) -> ([u8; LEN], File) {
    let mut hello = [0; LEN];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut extra = net::RecvAncillaryBuffer::new(&mut space);
    let buffers = &mut [IoSliceMut::new(&mut hello)];
    net::recvmsg(socket, buffers, &mut extra, RecvFlags::CMSG_CLOEXEC).unwrap();
    let Some(RecvAncillaryMessage::ScmRights(mut rights)) = extra.drain().next() else {
        panic!("the hello came without descriptors");
    };
    (hello, rights.next().unwrap().into())
}
