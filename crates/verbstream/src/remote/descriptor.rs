//! The name of an exposed region, and its bytes in a message.

use std::fmt;

use verbstream_verbs::RemoteAddress;

use super::Access;
use crate::{Error, ErrorKind, Result};

const VERSION: u8 = 1;
/// Added to the version of a descriptor whose region is exposed in parts.
const IN_PARTS: u8 = 0x80;
const MAX_PARTS: u64 = 1 << 16;

/// Names a region that a peer has exposed. It works only on the connection that it was made for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Descriptor {
    pub(crate) start: RemoteAddress,
    pub(super) len: u64,
    pub(super) access: Access,
    /// Unless this is 0, the region is exposed in parts of `1 << part_shift` bytes, and `start` names a list of
    /// their descriptors.
    pub(super) part_shift: u8,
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

    /// The list of its parts, if it has any.
    pub(super) fn parts(self) -> Option<Self> {
        let len = self.len.div_ceil(1 << self.part_shift).saturating_mul(Self::ENCODED_LEN as u64);
        (self.part_shift > 0).then_some(Self {
            start: self.start,
            len,
            access: Access::READ,
            part_shift: 0,
        })
    }

    /// The bytes to put in a message.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        let version = if self.part_shift == 0 { VERSION } else { VERSION | IN_PARTS };
        bytes[..3].copy_from_slice(&[version, self.access.0, self.part_shift]);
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
        if bytes[0] & !IN_PARTS != VERSION {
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
        let part_shift = if bytes[0] == VERSION { 0 } else { bytes[2] };
        let has_few_parts = part_shift == 0
            || len.checked_shr(part_shift.into()).is_some_and(|parts| parts < MAX_PARTS);
        match Access::from_bits(bytes[1]) {
            Some(access) if len > 0 && has_few_parts && address.checked_add(len).is_some() => {
                Ok(Self { start: RemoteAddress { address, key }, len, access, part_shift })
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
