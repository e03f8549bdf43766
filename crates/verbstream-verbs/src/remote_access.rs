//! What a peer may do to memory, and how it names that memory.

use std::ffi::c_uint;
use std::ops::BitOr;

use crate::sys;

/// A peer's rights to some memory. Combine them with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteAccess(pub(crate) c_uint);

impl RemoteAccess {
    /// No rights.
    pub const NONE: Self = Self(0);
    /// RDMA reads.
    pub const READ: Self = Self(sys::IBV_ACCESS_REMOTE_READ);
    /// RDMA writes, with or without immediate data.
    pub const WRITE: Self = Self(sys::IBV_ACCESS_REMOTE_WRITE);
    /// Compare-and-swap and fetch-add.
    pub const ATOMIC: Self = Self(sys::IBV_ACCESS_REMOTE_ATOMIC);
}

impl BitOr for RemoteAccess {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A byte of a peer's memory, and the key that opens it. Only the peer's device checks either.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteAddress {
    /// Its address in the peer's process.
    pub address: u64,
    /// The key of the region or window that holds it.
    pub key: u32,
}

impl RemoteAddress {
    /// The address `bytes` further on, wrapping.
    #[must_use]
    pub fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }
}
