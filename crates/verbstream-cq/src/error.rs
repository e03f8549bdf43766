//! Errors of a stream.

use std::io;
use std::sync::Arc;

/// Why a call on a stream failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(pub(crate) Cause);

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("n is 0, and a batch is never empty; ask for at least 1 message")]
    ZeroCount,
    #[error(
        "asked for {asked} messages, but the queue is at its limit with {waiting} waiting; \
         nothing was lost, so take some of them or ask for fewer"
    )]
    Overflow { asked: usize, waiting: usize },
    #[error("the queue was dropped, so there is nothing left to watch; drop its watchers too")]
    Closed,
    #[error(transparent)]
    Source(Arc<io::Error>),
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// `n` was 0.
    InvalidInput,
    /// More were asked for than can wait at once.
    Overflow,
    /// The stream was dropped.
    Closed,
    /// The source failed; see [`Error::io_error`].
    Source,
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        match self.0 {
            Cause::ZeroCount => ErrorKind::InvalidInput,
            Cause::Overflow { .. } => ErrorKind::Overflow,
            Cause::Closed => ErrorKind::Closed,
            Cause::Source(_) => ErrorKind::Source,
        }
    }

    /// Whether every later call gives this error too.
    pub fn is_fatal(&self) -> bool {
        matches!(self.0, Cause::Closed | Cause::Source(_))
    }

    /// The error that the source returned, if that is the cause.
    pub fn io_error(&self) -> Option<&io::Error> {
        match &self.0 {
            Cause::Source(error) => Some(error),
            _ => None,
        }
    }

    /// [`io_error`](Self::io_error), to keep as the source of another error.
    pub fn shared_io_error(&self) -> Option<Arc<io::Error>> {
        match &self.0 {
            Cause::Source(error) => Some(error.clone()),
            _ => None,
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error.0 {
            Cause::ZeroCount => io::ErrorKind::InvalidInput,
            Cause::Overflow { .. } => io::ErrorKind::OutOfMemory,
            Cause::Closed => io::ErrorKind::NotConnected,
            Cause::Source(source) => source.kind(),
        };
        Self::new(kind, error)
    }
}

/// Why a call that does not wait gave nothing.
///
/// The three cases are complete, so they can be matched without a wildcard.
#[derive(Clone, Debug, thiserror::Error)]
pub enum TryRecvError {
    /// Nothing is waiting yet.
    #[error("no completion is waiting")]
    Empty,
    /// The source has ended, and everything was taken.
    #[error("the source has ended")]
    Closed,
    /// The call or the source failed.
    #[error(transparent)]
    Failed(#[from] Error),
}
