//! libzmq's PUSH and PULL sockets, one pair each way. The library is loaded at run time.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::io;

use anyhow::{Context, Result, ensure};
use libloading::Library;
use verbstream_workloads::{Job, Outcome, Role, Rx, Tx, announce};

use crate::process::free_port;

const PULL: c_int = 7;
const PUSH: c_int = 8;

type Handle = *mut c_void;
/// `zmq_send` or `zmq_recv`.
type Transfer = unsafe extern "C" fn(Handle, *mut u8, usize, c_int) -> c_int;

/// Its calls block, which nothing else on the worker's thread minds.
struct Socket {
    handle: Handle,
    transfer: Transfer,
    buffer: Vec<u8>,
}

// SAFETY: libzmq lets a socket move between threads, and `&mut` keeps it to one at a time.
unsafe impl Send for Socket {}

fn load() -> Result<Library, libloading::Error> {
    // SAFETY: its initialisers do nothing that needs care.
    unsafe { Library::new("libzmq.so.5") }
}

pub(crate) fn is_installed() -> bool {
    load().is_ok()
}

/// The address is the server's two ports: that of its PULL socket, and that of its PUSH.
pub(crate) async fn run(job: &Job, role: Role, address: &str) -> Result<Outcome> {
    // After a failure its threads still run, so it is never unloaded.
    let library = std::mem::ManuallyDrop::new(load()?);
    let ports = match role {
        Role::Server => format!("{},{}", free_port()?, free_port()?),
        Role::Client => address.to_owned(),
    };
    let (inward, outward) = ports.split_once(',').context("the address is not two ports")?;
    let (context, mut tx, mut rx) = match role {
        Role::Server => open(&library, c"zmq_bind", [outward, inward], job.size)?,
        Role::Client => open(&library, c"zmq_connect", [inward, outward], job.size)?,
    };
    if role == Role::Server {
        announce(&ports);
    }
    let outcome = verbstream_workloads::run(job, role, &mut tx, &mut rx).await?;
    // SAFETY: each handle is live, and not used again. The last call waits until all was sent.
    unsafe {
        let end = |name: &[u8], handle| {
            library.get::<unsafe extern "C" fn(Handle) -> c_int>(name).map(|end| end(handle))
        };
        end(b"zmq_close", tx.handle)?;
        end(b"zmq_close", rx.handle)?;
        end(b"zmq_ctx_term", context as Handle)?;
    }
    Ok(outcome)
}

/// Gives the context's address too, since a pointer may not cross an await.
fn open(
    library: &Library,
    attach: &std::ffi::CStr,
    ports: [&str; 2],
    size: usize,
) -> Result<(usize, Socket, Socket)> {
    // SAFETY: these are the signatures of zmq.h, and each call gets a live context or socket.
    unsafe {
        let context = library.get::<unsafe extern "C" fn() -> Handle>(b"zmq_ctx_new")?();
        let new = library.get::<unsafe extern "C" fn(Handle, c_int) -> Handle>(b"zmq_socket")?;
        let attach = library
            .get::<unsafe extern "C" fn(Handle, *const c_char) -> c_int>(attach.to_bytes())?;
        let socket = |kind, port: &str, transfer: &[u8]| {
            let (handle, endpoint) =
                (new(context, kind), CString::new(format!("tcp://127.0.0.1:{port}"))?);
            ensure!(
                attach(handle, endpoint.as_ptr()) == 0,
                "libzmq: {}",
                io::Error::last_os_error()
            );
            Ok(Socket { handle, transfer: *library.get(transfer)?, buffer: vec![0; size.max(64)] })
        };
        Ok((
            context as usize,
            socket(PUSH, ports[0], b"zmq_send")?,
            socket(PULL, ports[1], b"zmq_recv")?,
        ))
    }
}

impl Tx for Socket {
    type Error = io::Error;

    async fn send(&mut self, message: &[u8]) -> io::Result<()> {
        // SAFETY: `zmq_send` only reads that many bytes.
        let sent =
            unsafe { (self.transfer)(self.handle, message.as_ptr().cast_mut(), message.len(), 0) };
        if sent < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

impl Rx for Socket {
    async fn receive(&mut self, _: usize, mut read: impl FnMut(&[u8])) -> Result<()> {
        // SAFETY: `zmq_recv` writes at most that many bytes.
        let len =
            unsafe { (self.transfer)(self.handle, self.buffer.as_mut_ptr(), self.buffer.len(), 0) };
        let len = usize::try_from(len).map_err(|_| io::Error::last_os_error())?;
        read(self.buffer.get(..len).context("a message was too long")?);
        Ok(())
    }
}
