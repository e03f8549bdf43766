//! What a peer may do to an exposed region.

use std::fmt;
use std::ops::BitOr;

use verbstream_verbs::RemoteAccess;

/// A peer's rights to a region. None implies another; combine them with `|`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Access(pub(super) u8);

const RIGHTS: [(Access, &str, RemoteAccess); 3] = [
    (Access::READ, "READ", RemoteAccess::READ),
    (Access::WRITE, "WRITE", RemoteAccess::WRITE),
    (Access::ATOMIC, "ATOMIC", RemoteAccess::ATOMIC),
];

impl Access {
    /// Reads.
    pub const READ: Self = Self(1);
    /// Writes, with or without immediate data.
    pub const WRITE: Self = Self(1 << 1);
    /// Compare-and-swap and fetch-add, with which a peer can learn and change any whole word.
    pub const ATOMIC: Self = Self(1 << 2);

    /// Whether these rights include all of `other`.
    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// The known rights among `bits`, if there are any.
    pub(super) fn from_bits(bits: u8) -> Option<Self> {
        Self(bits).rights().map(|(right, ..)| right).reduce(BitOr::bitor)
    }

    pub(crate) fn to_verbs(self) -> RemoteAccess {
        self.rights().fold(RemoteAccess::NONE, |all, (.., right)| all | right)
    }

    fn rights(self) -> impl Iterator<Item = (Self, &'static str, RemoteAccess)> {
        RIGHTS.into_iter().filter(move |&(right, ..)| self.contains(right))
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.rights().map(|(_, name, _)| name).collect::<Vec<_>>().join(" | "))
    }
}
