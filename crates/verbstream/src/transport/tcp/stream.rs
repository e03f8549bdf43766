//! The bytes of a connection, in the clear or under TLS.
#![allow(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::TcpStream;
use verbstream_proto::Refusal;

use super::socket::{self, Received};
#[cfg(feature = "tls")]
use super::tls::Tls;
use crate::addr::{AddrKind, HostPort};
use crate::{Addr, Config, Error, PeerInfo, Result, Transport};

/// The TLS that a stream is to have, if any.
#[derive(Default)]
pub(super) struct Protection(#[cfg(feature = "tls")] Option<Box<Tls>>);

impl Protection {
    /// For the end that dials `endpoint`, or without one for the end that listens.
    #[cfg_attr(not(feature = "tls"), expect(unused_variables))]
    pub(super) fn new(config: &Config, endpoint: Option<&HostPort>) -> Result<Self> {
        #[cfg(feature = "tls")]
        if config.port.requires_tls() {
            return endpoint
                .map_or_else(|| Tls::server(config), |it| Tls::client(config, it))
                .map(|tls| Self(Some(tls)));
        }
        Ok(Self::default())
    }
}

pub(crate) struct Stream {
    pub(super) socket: AsyncFd<Arc<OwnedFd>>,
    #[cfg_attr(not(feature = "tls"), expect(dead_code))]
    tls: Protection,
    pub(super) local: SocketAddr,
    pub(crate) peer: SocketAddr,
}

impl Stream {
    pub(super) fn new(stream: TcpStream, peer: SocketAddr, tls: Protection) -> Result<Self> {
        let failed = |error| Error::io("cannot wait on a socket", error);
        let (local, socket) = (
            stream.local_addr().map_err(failed)?,
            Arc::new(stream.into_std().map_err(failed)?.into()),
        );
        // SAFETY: an `OwnedFd` stays open and the same for as long as the `AsyncFd` shares it.
        let socket = unsafe {
            AsyncFd::register_with_interest(socket, Interest::READABLE | Interest::WRITABLE)
        };
        Ok(Self { socket: socket.map_err(|error| failed(error.into()))?, tls, local, peer })
    }

    pub(super) fn peer_info(&self) -> PeerInfo {
        let mut peer =
            PeerInfo::new(Transport::Tcp, Some(Addr(AddrKind::Tcp(HostPort::Ip(self.peer)))));
        self.vouch_for(&mut peer);
        peer
    }

    /// Gives `peer` what TLS has verified of this stream's.
    #[cfg_attr(not(feature = "tls"), expect(unused_variables))]
    pub(crate) fn vouch_for(&self, peer: &mut PeerInfo) {
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.tls.0 {
            peer.certificates = tls.certificates();
        }
    }

    /// Whether the socket has become readable. A read must follow, and no other is then due for that.
    #[inline]
    pub(super) fn take_readiness(&self) -> bool {
        let mut is_ready = false;
        let _ = self.socket.try_io(Interest::READABLE, |_| {
            is_ready = true;
            Err::<(), _>(io::ErrorKind::WouldBlock.into())
        });
        is_ready
    }

    #[inline]
    pub(super) fn receive(&mut self, spaces: &mut [IoSliceMut<'_>]) -> Result<Received> {
        #[cfg(feature = "tls")]
        if let Some(tls) = &mut self.tls.0 {
            return tls.receive(self.socket.as_fd(), spaces);
        }
        socket::receive(self.socket.as_fd(), spaces)
    }

    /// Says how many bytes it has taken, and leaves `slices` in any state. With none, it sends what is
    /// [unsent](Self::has_unsent).
    #[inline]
    pub(super) fn send(&mut self, slices: &mut [IoSlice<'_>]) -> Result<usize> {
        #[cfg(feature = "tls")]
        if let Some(tls) = &mut self.tls.0 {
            return tls.send(self.socket.as_fd(), slices);
        }
        if slices.is_empty() { Ok(0) } else { socket::send(self.socket.as_fd(), slices) }
    }

    /// Whether bytes that it has taken wait for room in the socket.
    #[inline]
    pub(super) fn has_unsent(&self) -> bool {
        #[cfg(feature = "tls")]
        return self.tls.0.as_ref().is_some_and(|tls| tls.has_unsent());
        #[cfg(not(feature = "tls"))]
        false
    }

    /// Whether the peer has begun a TLS handshake.
    pub(super) fn has_heard_tls(&self) -> bool {
        #[cfg(feature = "tls")]
        return self.tls.0.as_ref().is_some_and(|tls| tls.has_heard());
        #[cfg(not(feature = "tls"))]
        false
    }

    pub(super) fn shrink(&mut self) {
        #[cfg(feature = "tls")]
        self.tls.0.iter_mut().for_each(|tls| tls.shrink());
    }

    pub(crate) async fn write_all(&mut self, mut bytes: &[u8]) -> Result<()> {
        loop {
            bytes = &bytes[self.send(&mut [IoSlice::new(bytes)])?..];
            if bytes.is_empty() && !self.has_unsent() {
                return Ok(());
            }
            self.socket.writable().await.map_err(|_| Error::runtime_gone())?.clear_ready();
        }
    }

    /// Waits for at least one byte.
    pub(super) async fn read(&mut self, space: &mut [u8]) -> Result<usize> {
        loop {
            self.take_readiness();
            match self.receive(&mut [IoSliceMut::new(space)])?.len {
                0 if self.has_unsent() => self.write_all(&[]).await?,
                0 => drop(self.socket.readable().await.map_err(|_| Error::runtime_gone())?),
                len => return Ok(len),
            }
        }
    }

    pub(crate) async fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (mut bytes, mut filled) = ([0; N], 0);
        while filled < N {
            filled += self.read(&mut bytes[filled..]).await?;
        }
        Ok(bytes)
    }

    /// Tells the client that its handshake has failed with `error`, if the socket has room.
    pub(crate) fn refuse(&mut self, error: Error) -> Error {
        let (refusal, is_clear) = (Refusal::encode(error.refusal()), !self.has_heard_tls());
        let slices = &mut [IoSlice::new(&refusal)];
        let _ =
            if is_clear { socket::send(self.socket.as_fd(), slices) } else { self.send(slices) };
        error
    }
}
