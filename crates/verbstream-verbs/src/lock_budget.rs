//! How much memory this process can really lock.

use std::os::unix::fs::MetadataExt;
use std::{fmt, fs};

const CAP_IPC_LOCK: u64 = 1 << 14;
/// The kernel's fixed inode number for the first user namespace, where alone the capability counts.
const FIRST_USER_NAMESPACE: u64 = 0xefff_fffd;

/// What the kernel lets this process register. `Display` says so in words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LockBudget {
    /// `RLIMIT_MEMLOCK` in bytes, unless it is unlimited.
    pub limit: Option<usize>,
    /// Whether `CAP_IPC_LOCK` lifts the limit, which it does not inside a user namespace.
    pub is_exempt: bool,
    /// The bytes that are pinned already.
    pub pinned: usize,
}

impl LockBudget {
    /// The budget at this moment. Without `/proc`, it goes by the limit alone.
    pub fn now() -> Self {
        let status = fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
        // A kernel without user namespaces has no such file.
        let namespace =
            fs::metadata("/proc/self/ns/user").map_or(FIRST_USER_NAMESPACE, |it| it.ino());
        Self::parse(locked_memory_limit().map(|limit| limit as usize), &status, namespace)
    }

    fn parse(limit: Option<usize>, status: &str, namespace: u64) -> Self {
        let field = |name, radix| {
            let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
            u64::from_str_radix(line.trim_end_matches("kB").trim(), radix).unwrap_or(0)
        };
        let is_exempt =
            field("CapEff:", 16) & CAP_IPC_LOCK != 0 && namespace == FIRST_USER_NAMESPACE;
        Self { limit, is_exempt, pinned: (field("VmPin:", 10) << 10) as usize }
    }

    /// How many more bytes can be registered, or `None` if no limit applies.
    pub fn room(&self) -> Option<usize> {
        self.limit.filter(|_| !self.is_exempt).map(|limit| limit.saturating_sub(self.pinned))
    }

    /// How many more bytes can be registered with half of the limit still free. That much may go to
    /// what only adds speed. It is `usize::MAX` if no limit applies.
    pub fn spare(&self) -> usize {
        self.room()
            .zip(self.limit)
            .map_or(usize::MAX, |(room, limit)| room.saturating_sub(limit / 2))
    }
}

impl fmt::Display for LockBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.limit.map(|limit| limit >> 10) {
            None => f.write_str("unlimited"),
            Some(limit) if self.is_exempt => {
                write!(f, "unlimited, since CAP_IPC_LOCK lifts the limit of {limit} KiB")
            }
            Some(limit) => {
                write!(f, "{limit} KiB by `ulimit -l`, with {} KiB in use", self.pinned >> 10)
            }
        }
    }
}

/// `RLIMIT_MEMLOCK` in bytes, unless it is unlimited.
#[allow(unsafe_code)]
pub(crate) fn locked_memory_limit() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: `limit` is valid for writes.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;
    const USER: &str = "VmPin:\t    2048 kB\nCapEff:\t0000000000002000\n";
    const ROOT: &str = "VmPin:\t    2048 kB\nCapEff:\t000001ffffffffff\n";

    #[test]
    fn the_capability_counts_only_in_the_first_user_namespace() {
        let room = |status, namespace| LockBudget::parse(Some(8 * MIB), status, namespace).room();
        assert_eq!(room(ROOT, FIRST_USER_NAMESPACE), None);
        assert_eq!(room(ROOT, 0xf000_0123), Some(6 * MIB));
        assert_eq!(room(USER, FIRST_USER_NAMESPACE), Some(6 * MIB));
        assert_eq!(room("", FIRST_USER_NAMESPACE), Some(8 * MIB));
    }

    #[test]
    fn half_of_a_limit_is_never_spare() {
        let spare = |limit| LockBudget::parse(limit, USER, FIRST_USER_NAMESPACE).spare();
        assert_eq!([Some(MIB), Some(64 * MIB), None].map(spare), [0, 30 * MIB, usize::MAX]);
    }
}
