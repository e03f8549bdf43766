//! The byte that an iWARP peer may read, to learn that all it sent before has arrived.

use crate::{Features, HELLO_LEN, Hello, read_once, read_u32};

/// Where one end's byte is. It follows a hello that offers [`Features::BEACON`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Beacon {
    /// The byte's address.
    pub address: u64,
    /// The key of its region.
    pub key: u32,
}

impl Beacon {
    /// The bytes that it takes after a hello.
    pub const LEN: usize = 12;

    /// The bytes of `hello`, which then offers the beacon if there is one.
    pub fn offer(beacon: Option<Self>, mut hello: Hello) -> Vec<u8> {
        let Some(Self { address, key }) = beacon else { return hello.encode().to_vec() };
        hello.features = hello.features.with(Features::BEACON);
        [&hello.encode()[..], &address.to_le_bytes(), &key.to_le_bytes()].concat()
    }

    /// The beacon in `bytes`, from which `hello` was decoded.
    pub fn offered(hello: &Hello, bytes: &[u8]) -> Option<Self> {
        let address = u64::from_le_bytes(read_once(bytes, HELLO_LEN)?);
        let key = read_u32(bytes, HELLO_LEN + 8)?;
        hello.features.contains(Features::BEACON).then_some(Self { address, key })
    }
}
