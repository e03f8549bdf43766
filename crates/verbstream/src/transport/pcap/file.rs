//! Opens and reads a file or a pipe, and never waits in a way that the queue cannot end.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};

use crate::{Error, ErrorKind, Result};

/// The file at `path`, and whether it is a regular one, which has all its bytes already.
pub(super) fn open(path: &str) -> Result<(File, bool)> {
    // Without `NONBLOCK`, opening a FIFO would wait for its writer.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let opened = match path {
        "-" | "/dev/stdin" | "/dev/fd/0" | "/proc/self/fd/0" => {
            io::stdin().as_fd().try_clone_to_owned()
        }
        _ => rustix::fs::open(path, flags, Mode::empty()).map_err(io::Error::from),
    };
    let failed = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {
            let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
            let text = format!(
                "there is no file {path:?}; check the path, which is taken as written, and is \
                 absolute only after a third slash, as in pcap:///data/run.pcap"
            );
            Error::io("cannot open the capture", io::Error::new(io::ErrorKind::NotFound, text))
        }
        _ => Error::io("cannot open the capture", error),
    };
    let file = File::from(opened.map_err(failed)?);
    let metadata = file.metadata().map_err(failed)?;
    if metadata.is_dir() {
        let text = "this is a directory; name one capture file in it";
        return Err(Error::new(ErrorKind::InvalidAddress, text));
    }
    Ok((file, metadata.is_file()))
}

/// Reads `file` until `closed` is readable, and calls `before_waiting` when a pipe has run dry.
pub(super) struct Interruptible<'a, F> {
    pub(super) file: File,
    pub(super) closed: BorrowedFd<'a>,
    pub(super) before_waiting: F,
}

impl<F> Interruptible<'_, F> {
    fn is_ready(&self, timeout: Option<&Timespec>) -> io::Result<bool> {
        let mut watched =
            [self.file.as_fd(), self.closed].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        poll(&mut watched, timeout)?;
        if !watched[1].revents().is_empty() {
            return Err(io::Error::other("the receive queue was dropped"));
        }
        Ok(!watched[0].revents().is_empty())
    }
}

impl<F: FnMut()> Read for Interruptible<'_, F> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        // The poll comes first, because a FIFO that has had no writer yet reads as ended.
        if !self.is_ready(Some(&Timespec::default()))? {
            (self.before_waiting)();
            self.is_ready(None)?;
        }
        self.file.read(into).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::ErrorKind::Interrupted.into(),
            _ => error,
        })
    }
}
