//! How a TCP connection moves to a better transport.

use crate::{Violation, read_once};

/// The bytes in a [`Token`]. With a hello and a beacon, they fill InfiniBand's private data.
pub const TOKEN_LEN: usize = 12;
/// The bytes in an [`Offer`].
pub const OFFER_LEN: usize = 48;

/// Random bytes that tie a connection to the TCP handshake which gave them out.
pub type Token = [u8; TOKEN_LEN];

/// What a listener sends after its hello, if both ends [move](crate::Hello::moves).
///
/// Each way has a token of its own, so that whoever poses as the listener on one cannot use another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    /// What names its shared-memory listener, and the token to give there.
    pub shm: Option<(Token, Token)>,
    /// Its RDMA port, at the address that the client has reached, and the token to give there.
    pub rdma: Option<(u16, Token)>,
    /// Whether the client may stay.
    pub tcp: bool,
}

/// The client's answer to an [`Offer`], which is one byte. It has made that connection already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    /// Shared memory.
    Shm = 1,
    /// RDMA.
    Rdma = 2,
    /// It stays.
    Tcp = 3,
}

impl Offer {
    /// The bytes to send.
    pub fn encode(&self) -> [u8; OFFER_LEN] {
        let ((name, shm), (port, rdma)) =
            (self.shm.unwrap_or_default(), self.rdma.unwrap_or_default());
        let mut bytes = [0; OFFER_LEN];
        bytes[0] = u8::from(self.shm.is_some())
            | u8::from(self.rdma.is_some()) << 1
            | u8::from(self.tcp) << 2;
        bytes[2..4].copy_from_slice(&port.to_le_bytes());
        bytes[4..40].copy_from_slice([name, shm, rdma].as_flattened());
        bytes
    }

    /// Reads an offer.
    pub fn decode(bytes: &[u8; OFFER_LEN]) -> Self {
        let [name, shm, rdma] = [4, 16, 28].map(|at| read_once(bytes, at).unwrap_or_default());
        Self {
            shm: (bytes[0] & 1 != 0).then_some((name, shm)),
            rdma: (bytes[0] & 2 != 0).then_some((u16::from_le_bytes([bytes[2], bytes[3]]), rdma)),
            tcp: bytes[0] & 4 != 0,
        }
    }

    /// Reads the answer to this offer.
    pub fn choice(&self, byte: u8) -> Result<Choice, Violation> {
        match byte {
            1 if self.shm.is_some() => Ok(Choice::Shm),
            2 if self.rdma.is_some() => Ok(Choice::Rdma),
            3 if self.tcp => Ok(Choice::Tcp),
            _ => Err(Violation("it chose a transport that was not offered")),
        }
    }
}
