//! Who is at the other end of a connection.

#[cfg(feature = "tls")]
use rustls::pki_types::CertificateDer;

use crate::{Addr, Transport};

/// Who a peer is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerInfo {
    pub(crate) transport: Transport,
    pub(crate) addr: Option<Addr>,
    pub(crate) cred: Option<PeerCred>,
    #[cfg(feature = "tls")]
    pub(crate) certificates: Option<std::sync::Arc<[CertificateDer<'static>]>>,
}

impl PeerInfo {
    pub(crate) fn new(transport: Transport, addr: Option<Addr>) -> Self {
        Self {
            transport,
            addr,
            cred: None,
            #[cfg(feature = "tls")]
            certificates: None,
        }
    }

    pub(crate) fn of_process(cred: PeerCred) -> Self {
        Self { cred: Some(cred), ..Self::new(Transport::Shm, None) }
    }

    /// The chain that TLS has verified, with the peer's own certificate first. A client has one only if the
    /// listener asks for it. It stays when `auto://` moves the connection.
    #[cfg(feature = "tls")]
    pub fn certificates(&self) -> Option<&[CertificateDer<'static>]> {
        self.certificates.as_deref()
    }
    /// Its address, over RDMA and TCP.
    pub fn addr(&self) -> Option<&Addr> {
        self.addr.as_ref()
    }

    /// What the connection runs over.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// Its user and process, over shared memory.
    pub fn cred(&self) -> Option<PeerCred> {
        self.cred
    }
}

/// The credentials of a peer when it connected or began to listen, as the kernel gives them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerCred {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    /// 0 if our PID namespace lacks it.
    pub(crate) pid: i32,
}

impl PeerCred {
    /// Its effective user.
    pub fn uid(&self) -> u32 {
        self.uid
    }

    /// Its effective group.
    pub fn gid(&self) -> u32 {
        self.gid
    }

    /// Its process, unless that is outside this PID namespace.
    pub fn pid(&self) -> Option<u32> {
        (self.pid > 0).then_some(self.pid.cast_unsigned())
    }
}
