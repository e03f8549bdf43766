//! The one error type.

use std::sync::Arc;
use std::{fmt, io};

use verbstream_proto::{Ending, HandshakeError, Refusal, Violation};

/// The result of a call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The address is malformed, or its host cannot be resolved.
    InvalidAddress,
    /// An argument or a setting is out of range, such as an `n` of 0.
    InvalidInput,
    /// The message is above `max_message_size`, or the reservation above `max_reserve()`.
    MessageTooLarge,
    /// More was asked for than a stated limit allows. Nothing was lost.
    Overflow,
    /// libibverbs or librdmacm is not installed.
    LibraryMissing,
    /// No RDMA device serves the address.
    NoDevice,
    /// The limit on locked memory is too low.
    LockedMemory,
    /// Another listener has the address.
    AddrInUse,
    /// Nobody listens there, or the listener said no.
    ConnectionRefused,
    /// This user may not use the device or the peer, the listener does not admit this client, or a
    /// certificate was rejected.
    PermissionDenied,
    /// The peer speaks another protocol or another version of this one, or only one end has TLS.
    Incompatible,
    /// The peer broke the protocol.
    Protocol,
    /// The handshake, the close or the link ran out of time.
    TimedOut,
    /// The peer or the link went away, or the peer aborted or dropped its sender without finishing.
    PeerLost,
    /// The peer dropped its receive queue, or has disconnected this end.
    PeerClosed,
    /// An operation on remote memory was refused: by its descriptor, which fails only that call, or
    /// by a device, which ends the connection.
    RemoteAccess,
    /// This end was shut down or dropped, or its runtime was.
    Closed,
    /// The device failed or was removed.
    Device,
    /// The device or the transport cannot do this.
    Unsupported,
    /// The file is not a capture, or is damaged.
    BadCapture,
    /// The capture ends in the middle of a packet, as when its writer was interrupted.
    CutOff,
    /// Any other error of the system, or of a user's source.
    Io,
}

/// What went wrong. Its text names the cause and the remedy.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> verbstream::Result<()> {
/// # let (near, far) = verbstream::Connection::pair()?;
/// # let ((_, tx), (mut rx, _)) = (near.into_split(), far.into_split());
/// tx.abort();
/// let error = rx.recv().await.unwrap_err();
/// assert_eq!(error.kind(), verbstream::ErrorKind::PeerLost);
/// assert!(error.is_fatal());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Error(Arc<Inner>);

// It never changes once it is made, whatever its source may hold.
impl std::panic::UnwindSafe for Error {}
impl std::panic::RefUnwindSafe for Error {}

#[derive(Clone)]
struct Inner {
    kind: ErrorKind,
    fatal: bool,
    text: String,
    peer_reason: Option<Box<str>>,
    /// Why a handshake was refused, by either end.
    refusal: Option<Refusal>,
    /// A name did not resolve.
    is_lookup: bool,
    io_kind: Option<io::ErrorKind>,
    os_error: Option<i32>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// What went wrong, to match on.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the handle is finished. If so, later calls on it give this error again; if not,
    /// it is as usable as before.
    pub fn is_fatal(&self) -> bool {
        self.0.fatal
    }

    /// The system's error number, such as `EMFILE`, if a system call or a device gave one.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.0.os_error
    }

    /// The text that the peer gave to [`abort_with`](crate::SendQueue::abort_with). `Display` shows
    /// it escaped.
    pub fn peer_reason(&self) -> Option<&str> {
        self.0.peer_reason.as_deref()
    }

    /// An error of one call.
    pub(crate) fn new(kind: ErrorKind, text: impl fmt::Display) -> Self {
        let text = text.to_string();
        Self(Arc::new(Inner {
            kind,
            fatal: false,
            text,
            peer_reason: None,
            refusal: None,
            is_lookup: false,
            io_kind: None,
            os_error: None,
            source: None,
        }))
    }

    pub(crate) fn fatal(kind: ErrorKind, text: impl fmt::Display) -> Self {
        Self::new(kind, text).into_fatal()
    }

    fn with(mut self, change: impl FnOnce(&mut Inner)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    pub(crate) fn into_fatal(self) -> Self {
        self.with(|inner| inner.fatal = true)
    }

    /// The error of one peer, for a handle that goes on without it.
    pub(crate) fn into_passing(self) -> Self {
        self.with(|inner| inner.fatal = false)
    }

    /// The same error in other words.
    pub(crate) fn reworded(&self, text: impl fmt::Display) -> Self {
        self.clone().with(|inner| inner.text = text.to_string())
    }

    /// The same error, saying which `address` it is about.
    pub(crate) fn at(self, address: impl fmt::Display) -> Self {
        self.reworded(format_args!("{address}: {self}"))
    }

    pub(crate) fn caused_by(self, source: io::Error) -> Self {
        self.with(|inner| {
            (inner.os_error, inner.source) = (source.raw_os_error(), Some(Arc::new(source) as _))
        })
    }

    /// A system call failed while we were `doing` something.
    pub(crate) fn io(doing: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        use rustix::io::Errno;
        let error = error.into();
        let (kind, remedy) = match Errno::from_io_error(&error) {
            Some(Errno::MFILE | Errno::NFILE | Errno::TOOMANYREFS) => {
                (ErrorKind::Io, "; close some descriptors, or raise `ulimit -n`")
            }
            Some(Errno::NOMEM) => (ErrorKind::Io, "; free some memory, or raise `ulimit -v`"),
            Some(Errno::ADDRINUSE) => {
                (ErrorKind::AddrInUse, "; stop the other listener, or choose another address")
            }
            Some(Errno::CONNREFUSED) => {
                (ErrorKind::ConnectionRefused, "; check the address, and start the listener first")
            }
            Some(Errno::ACCESS | Errno::PERM) => {
                (ErrorKind::PermissionDenied, "; check this user's rights")
            }
            _ => (ErrorKind::Io, ""),
        };
        let text = format!("{doing}: {error}{remedy}");
        Self::new(kind, text).with(|inner| inner.io_kind = Some(error.kind())).caused_by(error)
    }

    pub(crate) fn mapping(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::InvalidInput => {
                Self::new(ErrorKind::InvalidInput, format_args!("cannot map memory: {error}"))
            }
            _ => Self::io("cannot map memory", error),
        }
    }

    pub(crate) fn verbs(error: verbstream_verbs::Error) -> Self {
        use verbstream_verbs::ErrorKind as Verbs;
        let new = |kind| Self::new(kind, &error);
        let ours = match error.kind() {
            Verbs::LibraryMissing => new(ErrorKind::LibraryMissing),
            Verbs::NoDevice => new(ErrorKind::NoDevice),
            Verbs::LockedMemory => new(ErrorKind::LockedMemory),
            Verbs::PermissionDenied => new(ErrorKind::PermissionDenied),
            Verbs::AddressInUse => new(ErrorKind::AddrInUse),
            Verbs::AddressNotAvailable => new(ErrorKind::InvalidAddress),
            Verbs::Unsupported => new(ErrorKind::Unsupported),
            Verbs::InvalidInput => new(ErrorKind::InvalidInput),
            Verbs::ConnectionRefused => new(ErrorKind::ConnectionRefused),
            Verbs::Unreachable => new(ErrorKind::TimedOut),
            Verbs::QueuePairFailed => Self::peer_lost(&error),
            Verbs::DeviceFailed => new(ErrorKind::Device),
            _ => new(ErrorKind::Io),
        };
        ours.with(|inner| {
            (inner.os_error, inner.source) = (error.raw_os_error(), Some(Arc::new(error) as _))
        })
    }

    pub(crate) fn peer_lost(how: impl fmt::Display) -> Self {
        let text = format!(
            "the peer is gone without an end mark ({how}); connect again, and if it exited on \
             purpose, have it await `shutdown` first"
        );
        Self::fatal(ErrorKind::PeerLost, text)
    }

    pub(crate) fn peer_aborted(reason: &[u8]) -> Self {
        let reason = String::from_utf8_lossy(reason);
        let text = format!("the peer aborted the connection, saying {reason:?}; connect again");
        Self::fatal(ErrorKind::PeerLost, text).with(|inner| inner.peer_reason = Some(reason.into()))
    }

    /// What a receiver gets after the last message.
    pub(crate) fn of_ending(ending: Ending) -> Result<()> {
        let text = "the peer dropped its send queue without saying that it had finished, so more may \
                    have been meant to come; have it call `shutdown` or `finish` first";
        (ending == Ending::Finished)
            .then_some(())
            .ok_or_else(|| Self::fatal(ErrorKind::PeerLost, text))
    }

    /// What calls would fail with after an orderly end, although by then none is left to make.
    pub(crate) fn closed() -> Self {
        Self::fatal(ErrorKind::Closed, "the connection is closed; connect again")
    }

    pub(crate) fn runtime_gone() -> Self {
        let text = "the runtime that made this handle has shut down; keep it running while the handle is in use";
        Self::fatal(ErrorKind::Closed, text)
    }

    pub(crate) fn timed_out(what: &str, limit: std::time::Duration, setting: &str) -> Self {
        let text = format!(
            "{what} within {limit:?}; check that the peer runs and can be reached, or raise `Config::{setting}`"
        );
        Self::fatal(ErrorKind::TimedOut, text)
    }

    pub(crate) fn violation(violation: Violation) -> Self {
        if violation == Violation::OUT_OF_MEMORY {
            return Self::io(violation, rustix::io::Errno::NOMEM).into_fatal();
        }
        let text = format!(
            "the peer broke the protocol: {violation}; check it for memory corruption, and connect again"
        );
        Self::fatal(ErrorKind::Protocol, text)
    }

    pub(crate) fn handshake(error: HandshakeError) -> Self {
        let (kind, remedy) = match error {
            HandshakeError::OtherProtocol | HandshakeError::Refused(Refusal::Incompatible) => {
                (ErrorKind::Incompatible, "check that the address is a verbstream listener's")
            }
            HandshakeError::OtherVersion(_) => (ErrorKind::Incompatible, "upgrade the older end"),
            HandshakeError::OutOfBounds => (ErrorKind::Protocol, "check the peer"),
            HandshakeError::Refused(Refusal::OtherUser) => (
                ErrorKind::PermissionDenied,
                "shared memory admits only the same user, so run both ends as one, or name the other's at each end with `Config::allow_uids`",
            ),
            HandshakeError::Refused(Refusal::Mtu) => (
                ErrorKind::Incompatible,
                "its port has a smaller MTU than ours, so long messages would fail; give both interfaces the same, with `ip link set INTERFACE mtu BYTES`",
            ),
            HandshakeError::Refused(Refusal::NotAdmitted) => (
                ErrorKind::PermissionDenied,
                "its program does not admit this client, so check who it allows",
            ),
            HandshakeError::Refused(Refusal::NeedsTls) => (
                ErrorKind::Incompatible,
                "it requires TLS, and the client has none; give the client `Config::tls_client`",
            ),
            HandshakeError::Refused(Refusal::NoTls) => (
                ErrorKind::Incompatible,
                "the client speaks TLS, and the listener has none; give the listener `Config::tls_server`",
            ),
            HandshakeError::Refused(Refusal::Late) => (
                ErrorKind::ConnectionRefused,
                "the client was slow in its handshake, so check its load and connect again",
            ),
            HandshakeError::Refused(Refusal::Resources) => (
                ErrorKind::ConnectionRefused,
                "it lacks a place for another peer, or has met its limit on memory (`ulimit -v`), descriptors (`ulimit -n`) or file size (`ulimit -f`), and its own error says which",
            ),
        };
        let ours = Self::new(kind, format_args!("{error}; {remedy}"));
        match error {
            HandshakeError::Refused(refusal) => ours.refusing(refusal),
            _ => ours,
        }
    }

    pub(crate) fn refused(refusal: Refusal) -> Self {
        Self::handshake(HandshakeError::Refused(refusal))
    }

    pub(crate) fn refusing(self, refusal: Refusal) -> Self {
        self.with(|inner| inner.refusal = Some(refusal))
    }

    /// Whether a client was refused for who it is or for its TLS, which the listener's owner must hear of.
    pub(crate) fn is_of_identity(&self) -> bool {
        matches!(self.0.refusal, Some(Refusal::NotAdmitted | Refusal::NeedsTls | Refusal::NoTls))
    }

    pub(crate) fn lookup(kind: ErrorKind, text: impl fmt::Display) -> Self {
        Self::new(kind, text).with(|inner| inner.is_lookup = true)
    }

    /// Whether connecting has failed for want of a listener, which may yet come.
    pub(crate) fn may_pass(&self) -> bool {
        use ErrorKind::{ConnectionRefused, PeerLost, TimedOut};
        let is_unreachable = matches!(
            self.0.io_kind,
            Some(
                io::ErrorKind::HostUnreachable
                    | io::ErrorKind::NetworkUnreachable
                    | io::ErrorKind::TimedOut
                    | io::ErrorKind::ConnectionReset
            )
        );
        is_unreachable
            || self.0.is_lookup
            || matches!(self.kind(), ConnectionRefused | PeerLost | TimedOut)
    }

    /// What a listener tells a peer whose handshake failed with this.
    pub(crate) fn refusal(&self) -> Refusal {
        self.0.refusal.unwrap_or(match self.kind() {
            ErrorKind::Incompatible | ErrorKind::Protocol => Refusal::Incompatible,
            ErrorKind::PermissionDenied if self.0.io_kind.is_none() => Refusal::OtherUser,
            _ => Refusal::Resources,
        })
    }

    /// The error of a source of ours, which may be a whole queue.
    #[cold]
    pub(crate) fn from_source(error: io::Error) -> Self {
        let of_queue =
            |error: io::Error| error.downcast().map_or_else(Self::peer_lost, Self::from_queue);
        error.downcast().map_or_else(of_queue, Self::into_fatal)
    }

    pub(crate) fn from_queue(error: verbstream_cq::Error) -> Self {
        use verbstream_cq::ErrorKind as Kind;
        match (error.kind(), error.io_error()) {
            (_, Some(source)) => {
                match source.get_ref().and_then(|inner| inner.downcast_ref::<Self>()) {
                    Some(ours) if ours.is_fatal() => ours.clone(),
                    _ => {
                        let text = format!("the source of messages failed: {source}");
                        Self::fatal(ErrorKind::Io, text).with(|inner| {
                            (inner.io_kind, inner.os_error) =
                                (Some(source.kind()), source.raw_os_error());
                            inner.source = error.shared_io_error().map(|source| source as _);
                        })
                    }
                }
            }
            (Kind::Overflow, _) => Self::new(
                ErrorKind::Overflow,
                format_args!("{error}, or raise `Config::spill_limit`"),
            ),
            (Kind::Closed, _) => Self::fatal(ErrorKind::Closed, error),
            _ => Self::new(ErrorKind::InvalidInput, error),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}

/// `main` prints this form, so it reads as a sentence.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.text)
    }
}

impl std::error::Error for Error {
    /// The error of the system, of the verbs libraries or of a user's source that caused this one.
    /// This error's own text includes it.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Io;
        let kind = error.0.io_kind.unwrap_or(match error.kind() {
            ErrorKind::InvalidAddress | ErrorKind::InvalidInput | ErrorKind::MessageTooLarge => {
                Io::InvalidInput
            }
            ErrorKind::Overflow | ErrorKind::LockedMemory => Io::OutOfMemory,
            ErrorKind::LibraryMissing | ErrorKind::NoDevice => Io::NotFound,
            ErrorKind::AddrInUse => Io::AddrInUse,
            ErrorKind::ConnectionRefused => Io::ConnectionRefused,
            ErrorKind::PermissionDenied | ErrorKind::RemoteAccess => Io::PermissionDenied,
            ErrorKind::Incompatible | ErrorKind::Protocol | ErrorKind::BadCapture => {
                Io::InvalidData
            }
            ErrorKind::CutOff => Io::UnexpectedEof,
            ErrorKind::TimedOut => Io::TimedOut,
            ErrorKind::PeerLost => Io::ConnectionReset,
            ErrorKind::PeerClosed | ErrorKind::Closed => Io::BrokenPipe,
            ErrorKind::Unsupported => Io::Unsupported,
            ErrorKind::Device | ErrorKind::Io => Io::Other,
        });
        Self::new(kind, error)
    }
}

/// Why a receive call that does not wait gave nothing.
///
/// The three cases are complete, so they can be matched without a wildcard.
#[derive(Clone, Debug, thiserror::Error)]
pub enum TryRecvError {
    /// No message is waiting yet.
    #[error("no message is waiting")]
    Empty,
    /// The peer has ended, and every message was taken.
    #[error("the peer has ended, and every message was taken")]
    Closed,
    /// The call or the queue failed.
    #[error(transparent)]
    Failed(#[from] Error),
}

impl TryRecvError {
    pub(crate) fn from_queue(error: verbstream_cq::TryRecvError) -> Self {
        match error {
            verbstream_cq::TryRecvError::Empty => Self::Empty,
            verbstream_cq::TryRecvError::Closed => Self::Closed,
            verbstream_cq::TryRecvError::Failed(error) => Self::Failed(Error::from_queue(error)),
        }
    }
}

/// Why [`SendQueue::try_send`](crate::SendQueue::try_send) sent nothing.
///
/// The two cases are complete, so they can be matched without a wildcard.
#[derive(Clone, Debug, thiserror::Error)]
pub enum TrySendError {
    /// There is no room until the peer receives.
    #[error("the send queue is full")]
    Full,
    /// The call or the queue failed.
    #[error(transparent)]
    Failed(#[from] Error),
}
