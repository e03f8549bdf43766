//! The name of an exposed region, and its bytes in a message.

use std::fmt;

use verbstream_verbs::RemoteAddress;

use super::Access;
use crate::{Error, ErrorKind, Result};

const VERSION: u8 = 1;

/// Names a region that a peer has exposed. It works only on the connection that it was made for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Descriptor {
    pub(crate) start: RemoteAddress,
    pub(super) len: u64,
    pub(super) access: Access,
}

impl Descriptor {
    /// The bytes in an encoded descriptor.
    pub const ENCODED_LEN: usize = 24;

    /// The bytes in the region, as its owner states them.
    #[allow(clippy::len_without_is_empty, reason = "it is never empty")]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// The rights to the region, as its owner states them.
    pub fn access(&self) -> Access {
        self.access
    }

    /// The bytes to put in a message.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        (bytes[0], bytes[1]) = (VERSION, self.access.0);
        bytes[4..8].copy_from_slice(&self.start.key.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.start.address.to_le_bytes());
        bytes[16..].copy_from_slice(&self.len.to_le_bytes());
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave.
    ///
    /// # Errors
    ///
    /// [`Incompatible`](ErrorKind::Incompatible) for another version, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) for bytes that are no descriptor.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let invalid = |cause: fmt::Arguments<'_>| {
            let text = format!("{cause}; pass exactly what `Descriptor::to_bytes` gave");
            Error::new(ErrorKind::InvalidInput, text)
        };
        let bytes = <[u8; Self::ENCODED_LEN]>::try_from(bytes).map_err(|_| {
            invalid(format_args!(
                "a descriptor has {} bytes, not {}",
                Self::ENCODED_LEN,
                bytes.len()
            ))
        })?;
        if bytes[0] != VERSION {
            let text = format!(
                "the descriptor is of version {}, and this end knows {VERSION}; check that these \
                 bytes are one, and upgrade the older end",
                bytes[0]
            );
            return Err(Error::new(ErrorKind::Incompatible, text));
        }
        let key = u32::from_le_bytes(std::array::from_fn(|index| bytes[4 + index]));
        let [address, len] =
            [8, 16].map(|at| u64::from_le_bytes(std::array::from_fn(|index| bytes[at + index])));
        match Access::from_bits(bytes[1]) {
            Some(access) if len > 0 && address.checked_add(len).is_some() => {
                Ok(Self { start: RemoteAddress { address, key }, len, access })
            }
            _ => Err(invalid(format_args!("the descriptor has no rights, or an impossible range"))),
        }
    }
}

// Leaves out the key and the address, which do not belong in a log.
impl fmt::Debug for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Descriptor")
            .field("len", &self.len)
            .field("access", &self.access)
            .finish_non_exhaustive()
    }
}
