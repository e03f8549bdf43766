//! One read, write or atomic, and the checks that it must pass.

use super::{Access, Buffer, Descriptor};
use crate::error::{Error, ErrorKind, Result};

pub(crate) enum Work {
    Read(Buffer),
    /// With its immediate data, if it has any.
    Write(Buffer, Option<u32>),
    CompareAndSwap {
        expected: u64,
        new: u64,
    },
    FetchAdd(u64),
}

impl Work {
    pub(crate) fn buffer(&self) -> Option<&Buffer> {
        match self {
            Self::Read(buffer) | Self::Write(buffer, _) => Some(buffer),
            Self::CompareAndSwap { .. } | Self::FetchAdd(_) => None,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.buffer().map_or(size_of::<u64>(), Buffer::selected_len)
    }

    pub(super) fn into_buffer(self) -> Option<Buffer> {
        match self {
            Self::Read(buffer) | Self::Write(buffer, _) => Some(buffer),
            Self::CompareAndSwap { .. } | Self::FetchAdd(_) => None,
        }
    }

    /// Refuses what the peer's device would, since that would end the connection.
    pub(crate) fn check(&self, target: Descriptor, offset: u64) -> Result<()> {
        let (len, right) = (target.len(), self.name_and_right().1);
        let (kind, problem) = if offset.checked_add(self.len() as u64).is_none_or(|end| end > len) {
            (
                ErrorKind::RemoteAccess,
                format!("is out of bounds; stay within the region's {len} bytes"),
            )
        } else if !target.access().contains(right) {
            let remedy = format!("have the peer expose the region with `Access::{right:?}`");
            (ErrorKind::RemoteAccess, format!("is not allowed; {remedy}"))
        } else if right == Access::ATOMIC
            && !target.start.offset(offset).address.is_multiple_of(size_of::<u64>() as u64)
        {
            let remedy = "use a multiple of 8, in a region that starts at one";
            (ErrorKind::InvalidInput, format!("is not aligned; {remedy}"))
        } else {
            return Ok(());
        };
        Err(Error::new(kind, format_args!("{} {problem}", self.describe(offset))))
    }

    pub(crate) fn describe(&self, offset: u64) -> String {
        format!("a {} of {} bytes at offset {offset}", self.name_and_right().0, self.len())
    }

    fn name_and_right(&self) -> (&'static str, Access) {
        match self {
            Self::Read(_) => ("read", Access::READ),
            Self::Write(..) => ("write", Access::WRITE),
            Self::CompareAndSwap { .. } => ("compare-and-swap", Access::ATOMIC),
            Self::FetchAdd(_) => ("fetch-add", Access::ATOMIC),
        }
    }
}

/// The work, handed back, and the old value if it was an atomic.
pub(crate) type Outcome = Result<(Work, u64)>;
