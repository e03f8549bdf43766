//! The thread that waits on a context's event descriptor.

#![allow(unsafe_code)]

use std::io::{self, PipeReader, PipeWriter, Write};
use std::ops::ControlFlow;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use crate::error::{Error, Result, errno};

/// Dropping it ends the thread.
#[derive(Debug)]
pub(super) struct Reader {
    /// Both ends, so that a write cannot raise `SIGPIPE` after the thread has left by itself.
    stop: Arc<(PipeReader, PipeWriter)>,
    thread: Option<JoinHandle<()>>,
}

impl Reader {
    /// Calls `on_ready` while `fd` is readable, until it breaks. Its argument says that `fd` can no
    /// longer be waited on.
    pub(super) fn start(
        fd: BorrowedFd<'_>,
        mut on_ready: impl FnMut(bool) -> ControlFlow<()> + Send + 'static,
    ) -> Result<Self> {
        let start = || -> io::Result<Self> {
            // A duplicate, since the thread outlives the context if it drops this value itself.
            let fd = fd.try_clone_to_owned()?;
            let stop = Arc::new(io::pipe()?);
            let stopped = Arc::clone(&stop);
            let run = move || {
                while let Some(closed) = wait(&fd, &stopped.0) {
                    if on_ready(closed).is_break() {
                        break;
                    }
                }
            };
            let thread = Some(thread::Builder::new().name("verbs-events".into()).spawn(run)?);
            Ok(Self { stop, thread })
        };
        start().map_err(|error| {
            Error::os("start reading device events", error.raw_os_error().unwrap_or(0))
        })
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        // A byte rather than a close, which a forked child's copy of the pipe would hide.
        let told = (&self.stop.1).write_all(&[0]).is_ok();
        if let Some(thread) = self.thread.take()
            && told
            && thread.thread().id() != thread::current().id()
        {
            // Brief: the thread blocks nowhere but in `wait`. An error is a waker's panic.
            let _ = thread.join();
        }
    }
}

/// Returns `None` when told to stop, and otherwise whether `fd` is closed.
fn wait(fd: &OwnedFd, stop: &PipeReader) -> Option<bool> {
    let mut fds = [fd.as_raw_fd(), stop.as_raw_fd()].map(|fd| libc::pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    });
    // SAFETY: the array has the length given.
    while unsafe { libc::poll(fds.as_mut_ptr(), fds.len() as libc::nfds_t, -1) } < 0 {
        if errno() != libc::EINTR {
            return Some(true);
        }
    }
    let [events, stop] = fds.map(|fd| fd.revents);
    (stop == 0).then_some(events & !libc::POLLIN != 0)
}
