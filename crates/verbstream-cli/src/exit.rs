//! From an error to the exit status.

use std::process::ExitCode;
use std::{fmt, io};

use anyhow::Result;
use verbstream::ErrorKind;

use crate::report::{note, with_flags};

const FAILURE: u8 = 1;
const USAGE: u8 = 2;
const MACHINE: u8 = 3;
const LINK: u8 = 4;
const CAPTURE: u8 = 5;
pub(crate) const INTERRUPTED: u8 = 130;

/// Arguments that cannot work together.
#[derive(Debug)]
pub(crate) struct Usage(pub(crate) String);

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// `check` has found a fault, and has reported it.
#[derive(Debug)]
pub(crate) struct ChecksFailed(pub(crate) usize);

impl fmt::Display for ChecksFailed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of the checks failed", self.0)
    }
}

impl std::error::Error for ChecksFailed {}

/// `recv` has stopped before the last message.
#[derive(Debug)]
pub(crate) struct Unwritten {
    pub(crate) written: u64,
    pub(crate) sent: u64,
}

impl fmt::Display for Unwritten {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the receiver wrote {} of {} messages; check its --count",
            self.written, self.sent
        )
    }
}

impl std::error::Error for Unwritten {}

pub(crate) fn status(outcome: Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // Only our own output gives a bare `io::Error` of this kind: its reader has had enough.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    // The text of the library's error includes its sources.
    let ours = error.chain().position(|cause| cause.is::<verbstream::Error>());
    let causes = error.chain().take(ours.map_or(usize::MAX, |ours| ours + 1));
    let text = Vec::from_iter(causes.map(ToString::to_string)).join(": ");
    note(format_args!("error: {}", with_flags(&text)));
    ExitCode::from(match error.downcast_ref::<verbstream::Error>() {
        Some(error) => of_kind(error.kind()),
        None if error.is::<Usage>() => USAGE,
        None if error.is::<ChecksFailed>() || error.is::<Unwritten>() => LINK,
        None if error.is::<verbstream_udp::capture::Error>() => CAPTURE,
        None => FAILURE,
    })
}

fn of_kind(kind: ErrorKind) -> u8 {
    use ErrorKind::*;
    match kind {
        InvalidAddress | InvalidInput | MessageTooLarge => USAGE,
        LibraryMissing | NoDevice | LockedMemory | PermissionDenied | Unsupported => MACHINE,
        AddrInUse | ConnectionRefused | Incompatible | Protocol | TimedOut | PeerLost
        | PeerClosed | Device => LINK,
        CutOff | BadCapture => CAPTURE,
        _ => FAILURE,
    }
}
