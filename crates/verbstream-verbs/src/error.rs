//! The crate's one error type, and the remedy for each system error.

use std::sync::Arc;
use std::{fmt, io};

use crate::lock_budget::locked_memory_limit;

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. The text names the cause and the remedy; [`kind`](Self::kind) is for matching.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Error {
    kind: ErrorKind,
    errno: Option<i32>,
    message: Arc<str>,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// libibverbs or librdmacm could not be loaded.
    LibraryMissing,
    /// There is no RDMA device, or none with that name or address.
    NoDevice,
    /// The process may not lock that much memory.
    LockedMemory,
    /// The process may not use the device or the port number.
    PermissionDenied,
    /// Something else is bound to the address.
    AddressInUse,
    /// The address is not one of this machine's.
    AddressNotAvailable,
    /// The device or its driver lacks the feature.
    Unsupported,
    /// An argument is out of range, or the object is in the wrong state for the call.
    InvalidInput,
    /// Memory, descriptors or room in a queue ran out.
    Exhausted,
    /// The peer rejected the connection, or nothing listens there.
    ConnectionRefused,
    /// The peer could not be found, or did not answer.
    Unreachable,
    /// The queue pair is in the error state, and takes no more work.
    QueuePairFailed,
    /// The device failed or was removed.
    DeviceFailed,
    /// Anything else.
    Other,
}

impl Error {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The `errno` behind this error, if there was one.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.errno
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<Arc<str>>) -> Self {
        Self { kind, errno: None, message: message.into() }
    }

    pub(crate) fn invalid(message: impl Into<Arc<str>>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// `action` completes the sentence "cannot ...". Some providers negate `errno`.
    #[cold]
    pub(crate) fn os(action: impl fmt::Display, errno: i32) -> Self {
        let errno = errno.saturating_abs();
        let (kind, remedy) = diagnose(errno);
        Self::explained(kind, action, errno, remedy)
    }

    /// For calls that find no RDMA support at all, which the libraries report in many ways.
    pub(crate) fn discovery(action: &str, errno: i32) -> Self {
        match errno {
            libc::EACCES | libc::EMFILE | libc::ENFILE | libc::ENOMEM => Self::os(action, errno),
            _ => Self::explained(ErrorKind::NoDevice, action, errno, ADD_A_DEVICE),
        }
    }

    /// For calls that pin memory.
    pub(crate) fn pinning(action: impl fmt::Display, errno: i32) -> Self {
        Self::pinning_under(locked_memory_limit(), action, errno)
    }

    fn pinning_under(limit: Option<u64>, action: impl fmt::Display, errno: i32) -> Self {
        match (errno, limit) {
            (libc::ENOMEM, Some(limit)) | (libc::EPERM, Some(limit @ 0)) => {
                let remedy = format!(
                    "this process may lock {limit} bytes in all (RLIMIT_MEMLOCK); use smaller \
                     queues, or raise the limit with `ulimit -l`, `memlock` in \
                     /etc/security/limits.conf, `LimitMEMLOCK=` in a systemd unit or \
                     `--ulimit memlock=-1` for a container"
                );
                Self::explained(ErrorKind::LockedMemory, action, errno, &remedy)
            }
            _ => Self::os(action, errno),
        }
    }

    pub(crate) fn explained(
        kind: ErrorKind,
        action: impl fmt::Display,
        errno: i32,
        remedy: &str,
    ) -> Self {
        let cause = io::Error::from_raw_os_error(errno);
        Self {
            errno: Some(errno),
            ..Self::new(kind, format!("cannot {action}: {cause}; {remedy}"))
        }
    }
}

const ADD_A_DEVICE: &str = "no RDMA device is usable: check `rdma link`, load the ib_uverbs and \
    rdma_ucm modules, or add a software device with `rdma link add rxe0 type rxe netdev INTERFACE`";

fn diagnose(errno: i32) -> (ErrorKind, &'static str) {
    match errno {
        libc::ENODEV => (
            ErrorKind::NoDevice,
            "use the address of an interface that `rdma link` lists, which loopback usually is not",
        ),
        libc::EACCES | libc::EPERM => (
            ErrorKind::PermissionDenied,
            "check access to /dev/infiniband, and use a port number of 1024 or more",
        ),
        libc::EADDRINUSE => (
            ErrorKind::AddressInUse,
            "choose another port, or find its owner with `rdma resource show cm_id`",
        ),
        libc::EADDRNOTAVAIL => (
            ErrorKind::AddressNotAvailable,
            "use a local address on an interface that `rdma link` lists",
        ),
        libc::EOPNOTSUPP | libc::ENOSYS | libc::EPROTONOSUPPORT | libc::EAFNOSUPPORT => {
            (ErrorKind::Unsupported, "use a device and kernel that have this feature")
        }
        libc::EINVAL => (
            ErrorKind::InvalidInput,
            "check the order of calls, and the sizes against `ibv_devinfo -v`",
        ),
        libc::EMFILE | libc::ENFILE => {
            (ErrorKind::Exhausted, "close some descriptors, or raise the limit with `ulimit -n`")
        }
        libc::ENOMEM | libc::ENOSPC | libc::EAGAIN => {
            (ErrorKind::Exhausted, "use fewer or smaller queues and buffers")
        }
        libc::ECONNREFUSED | libc::ECONNRESET => (
            ErrorKind::ConnectionRefused,
            "check that the peer is listening on that address and port",
        ),
        libc::ETIMEDOUT | libc::EHOSTUNREACH | libc::ENETUNREACH | libc::ENETDOWN | libc::ENXIO => {
            (
                ErrorKind::Unreachable,
                "check the address, and that `rdma link` shows an active link at both ends",
            )
        }
        libc::EIO => (
            ErrorKind::DeviceFailed,
            "the device failed or was removed: drop its handles and see `dmesg`",
        ),
        _ => (ErrorKind::Other, "see `dmesg` for the driver's reason"),
    }
}

/// The calling thread's `errno`. Read it before anything that may allocate.
pub(crate) fn errno() -> i32 {
    io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind {
            ErrorKind::LibraryMissing | ErrorKind::NoDevice => io::ErrorKind::NotFound,
            ErrorKind::LockedMemory => io::ErrorKind::OutOfMemory,
            ErrorKind::PermissionDenied => io::ErrorKind::PermissionDenied,
            ErrorKind::AddressInUse => io::ErrorKind::AddrInUse,
            ErrorKind::AddressNotAvailable => io::ErrorKind::AddrNotAvailable,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::ConnectionRefused => io::ErrorKind::ConnectionRefused,
            ErrorKind::Unreachable => io::ErrorKind::HostUnreachable,
            ErrorKind::QueuePairFailed => io::ErrorKind::ConnectionAborted,
            ErrorKind::Exhausted | ErrorKind::DeviceFailed | ErrorKind::Other => {
                io::ErrorKind::Other
            }
        };
        Self::new(kind, error)
    }
}

/// For the errors of [`Memory`](crate::Memory).
impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        let invalid = || Self::invalid(format!("cannot map memory: {error}"));
        error.raw_os_error().map_or_else(invalid, |errno| Self::os("map memory", errno))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_locked_memory_limit_is_blamed_only_when_it_can_be_the_cause() {
        let kind = |limit, errno| Error::pinning_under(limit, "register", errno).kind();
        assert_eq!(kind(Some(65536), libc::ENOMEM), ErrorKind::LockedMemory);
        assert_eq!(kind(Some(0), libc::EPERM), ErrorKind::LockedMemory);
        assert_eq!(kind(Some(65536), libc::EPERM), ErrorKind::PermissionDenied);
        assert_eq!(kind(None, libc::ENOMEM), ErrorKind::Exhausted);
    }

    #[test]
    fn a_negated_errno_means_the_same() {
        let error = Error::os("post", -libc::EINVAL);
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert_eq!(error.raw_os_error(), Some(libc::EINVAL));
    }
}
