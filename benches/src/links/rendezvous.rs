//! How the two ends of a bare link find each other and share a descriptor.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use anyhow::{Result, bail};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use tokio::net::{TcpListener, TcpStream};
use verbstream_workloads::{Role, announce};

pub(super) fn connect(role: Role, address: &str) -> Result<UnixStream> {
    let name = SocketAddr::from_abstract_name(address)?;
    if role == Role::Client {
        return Ok(UnixStream::connect_addr(&name)?);
    }
    let listener = UnixListener::bind_addr(&name)?;
    announce(address);
    Ok(listener.accept()?.0)
}

/// The server listens on a free port of loopback, whatever `address` is.
pub(super) async fn connect_tcp(role: Role, address: &str) -> Result<TcpStream> {
    let stream = if role == Role::Client {
        TcpStream::connect(address).await?
    } else {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        announce(listener.local_addr()?);
        listener.accept().await?.0
    };
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// Gives the peer a copy of `own`, and returns the descriptor that it gave in turn.
pub(super) fn exchange(socket: &UnixStream, own: &impl AsFd) -> Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let rights = [own.as_fd()];
    let mut outgoing = SendAncillaryBuffer::new(&mut space);
    outgoing.push(SendAncillaryMessage::ScmRights(&rights));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut outgoing, SendFlags::empty())?;

    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut incoming = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut incoming, RecvFlags::CMSG_CLOEXEC)?;
    if let Some(RecvAncillaryMessage::ScmRights(mut rights)) = incoming.drain().next()
        && let Some(descriptor) = rights.next()
    {
        return Ok(descriptor);
    }
    bail!("the peer sent no descriptor: do both ends have the same --link?")
}
