//! The byte that an iWARP peer may read, to learn that all it sent before has arrived.

use crate::{HELLO_LEN, read_once, read_u32};

/// Where one end's byte is. It follows each hello over verbs, and is zeros except on iWARP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Beacon {
    /// The byte's address.
    pub address: u64,
    /// The key of its region.
    pub key: u32,
}

impl Beacon {
    /// The bytes that it takes after a hello.
    pub const LEN: usize = 12;

    /// The bytes to send.
    pub fn encode(&self) -> Vec<u8> {
        [&self.address.to_le_bytes()[..], &self.key.to_le_bytes()].concat()
    }

    /// The beacon behind the hello in `bytes`.
    pub fn after_hello(bytes: &[u8]) -> Option<Self> {
        let address = u64::from_le_bytes(read_once(bytes, HELLO_LEN)?);
        Some(Self { address, key: read_u32(bytes, HELLO_LEN + 8)? })
    }
}
