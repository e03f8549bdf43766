//! The settings of `auto://`.

use std::fmt;

use verbstream_proto::{TOKEN_LEN, Token};

/// What a connection runs over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory.
    Shm,
    /// A reliable connection of an RDMA device.
    Rdma,
    /// TCP.
    Tcp,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Shm => "shm",
            Self::Rdma => "rdma",
            Self::Tcp => "tcp",
        })
    }
}

/// The token in the handshake of a connection that moves from TCP.
#[derive(Clone, Copy, Debug)]
pub(crate) enum TokenUse {
    None,
    Give(Token),
    /// The listener leaves it in the connection's private data.
    Expect,
}

impl TokenUse {
    /// What a client adds to its hello.
    pub(crate) fn given(&self) -> &[u8] {
        match self {
            Self::Give(token) => token,
            Self::None | Self::Expect => &[],
        }
    }

    pub(crate) fn expected_len(&self) -> usize {
        if let Self::Expect = self { TOKEN_LEN } else { 0 }
    }
}
