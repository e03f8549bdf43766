//! Has the kernel signal an eventfd, as it does when an asynchronous read completes.
//!
//! `write` blocks on a full eventfd unless `O_NONBLOCK` is set, and whoever shares the eventfd can
//! clear that flag at any moment. The kernel's own signal never waits, and wakes a full eventfd too.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Mutex;

use libc::{c_long, c_ulong};

use crate::lock;

/// What the process takes of `fs.aio-max-nr`. The kernel rounds its ring up to a page.
const REQUESTS: c_long = 8;
/// The completions in such a page, of 32 bytes each.
const COMPLETIONS: usize = 128;
/// Other threads can fill the ring again between our emptying it and our next try. A guess.
const TRIES: usize = 8;
const IOCB_FLAG_RESFD: u32 = 1;

/// `struct iocb` of `linux/aio_abi.h`, which libc has only for glibc. Opcode 0 is a read.
#[derive(Default)]
#[repr(C)]
struct Iocb {
    data: u64,
    key_and_rw_flags: u64,
    opcode: u16,
    priority: i16,
    descriptor: u32,
    buffer: u64,
    len: u64,
    offset: i64,
    reserved: u64,
    flags: u32,
    eventfd: u32,
}

/// The process's one AIO context. It is never destroyed, since that blocks for milliseconds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Aio(c_ulong);

impl Aio {
    pub(super) fn get() -> io::Result<Self> {
        // With the process that made it, since a forked child needs its own.
        static CONTEXT: Mutex<Option<(u32, Aio)>> = Mutex::new(None);
        let (mut context, process) = (lock(&CONTEXT), std::process::id());
        if let Some((_, aio)) = context.filter(|(owner, _)| *owner == process) {
            return Ok(aio);
        }
        let mut id: c_ulong = 0;
        // SAFETY: it writes only to `id`.
        if unsafe { libc::syscall(libc::SYS_io_setup, REQUESTS, &raw mut id) } != 0 {
            return Err(io::Error::last_os_error());
        }
        *context = Some((process, Self(id)));
        Ok(Self(id))
    }

    /// Signals `eventfd` by reading no bytes from `socket`, which completes within the call.
    pub(super) fn signal(self, eventfd: BorrowedFd<'_>, socket: BorrowedFd<'_>) -> io::Result<()> {
        let mut request = Iocb {
            descriptor: socket.as_raw_fd() as u32,
            flags: IOCB_FLAG_RESFD,
            eventfd: eventfd.as_raw_fd() as u32,
            ..Iocb::default()
        };
        let requests = [&raw mut request];
        for _ in 0..TRIES {
            // SAFETY: the request is valid during the call, and names no buffer.
            if unsafe { libc::syscall(libc::SYS_io_submit, self.0, 1 as c_long, &requests) } == 1 {
                return Ok(());
            }
            let error = io::Error::last_os_error();
            if error.kind() != io::ErrorKind::WouldBlock {
                return Err(error);
            }
            self.discard_completions();
        }
        Err(io::ErrorKind::WouldBlock.into())
    }

    #[cold]
    fn discard_completions(self) {
        let (mut completions, no_wait) = ([[0u64; 4]; COMPLETIONS], [0i64; 2]);
        let (least, most) = (0 as c_long, COMPLETIONS as c_long);
        // SAFETY: there is room for `most` completions, and `no_wait` covers any `timespec`.
        unsafe {
            let completions = completions.as_mut_ptr();
            libc::syscall(libc::SYS_io_getevents, self.0, least, most, completions, &no_wait)
        };
    }
}
