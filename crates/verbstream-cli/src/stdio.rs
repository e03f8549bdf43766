//! The standard streams, whatever the parent made them: files, pipes or sockets, blocking or not.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

/// Reads and writes a descriptor with no buffer, and waits even if it is non-blocking. That flag is
/// shared with the parent, so it is not ours to clear.
#[derive(Debug)]
pub(crate) struct Blocking<F>(pub(crate) F);

impl<F: AsFd> Blocking<F> {
    /// Whether a read would return at once.
    pub(crate) fn is_readable(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    fn transfer(
        &self,
        ready: PollFlags,
        mut call: impl FnMut() -> Result<usize, Errno>,
    ) -> io::Result<usize> {
        loop {
            match call() {
                Err(Errno::AGAIN) => match poll(&mut [PollFd::new(&self.0, ready)], None) {
                    Ok(_) | Err(Errno::INTR) => {}
                    Err(error) => return Err(error.into()),
                },
                Err(Errno::INTR) => {}
                Err(Errno::FBIG) => {
                    let text = "it has reached the file size limit; check `ulimit -f`";
                    return Err(io::Error::new(io::ErrorKind::FileTooLarge, text));
                }
                done => return Ok(done?),
            }
        }
    }
}

impl<F: AsFd> Read for Blocking<F> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.transfer(PollFlags::IN, || rustix::io::read(&self.0, &mut *into))
    }
}

impl<F: AsFd> Write for Blocking<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.transfer(PollFlags::OUT, || rustix::io::write(&self.0, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn is_stdin(path: &Path) -> bool {
    matches!(path.to_str(), Some("-" | "/dev/stdin" | "/dev/fd/0" | "/proc/self/fd/0"))
}

pub(crate) fn is_stdout(path: &Path) -> bool {
    matches!(path.to_str(), Some("-" | "/dev/stdout" | "/dev/fd/1" | "/proc/self/fd/1"))
}

/// A socket cannot be opened again by its path, so a standard stream is duplicated.
pub(crate) fn duplicate(stream: impl AsFd) -> io::Result<File> {
    Ok(stream.as_fd().try_clone_to_owned()?.into())
}
