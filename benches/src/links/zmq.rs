//! libzmq's PUSH and PULL sockets, one pair each way, and its PUB and SUB. The library is loaded at run time.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::io;

use anyhow::{Context, Result, ensure};
use libloading::Library;
use verbstream_workloads::{Job, Outcome, Role, Rx, Tx, announce, fan_out};

use crate::process::free_port;

const SUB: c_int = 2;
const PULL: c_int = 7;
const PUSH: c_int = 8;
/// A PUB that tells of subscriptions, and that can wait in place of dropping.
const XPUB: c_int = 9;
const SUBSCRIBE: c_int = 6;
const XPUB_VERBOSE: c_int = 40;
const XPUB_NODROP: c_int = 69;

type Handle = *mut c_void;
/// `zmq_send` or `zmq_recv`.
type Transfer = unsafe extern "C" fn(Handle, *mut u8, usize, c_int) -> c_int;

/// Its calls block, which nothing else on the worker's thread minds.
struct Socket {
    handle: Handle,
    send: Transfer,
    receive: Transfer,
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
    let (context, attach) =
        (Zmq::new(&library)?, if role == Role::Server { "zmq_bind" } else { "zmq_connect" });
    let [to, from] = if role == Role::Server { [outward, inward] } else { [inward, outward] }
        .map(|port| format!("tcp://127.0.0.1:{port}"));
    let (mut tx, mut rx) = (
        context.socket(PUSH, &[], (attach, &to), job.size)?,
        context.socket(PULL, &[], (attach, &from), job.size)?,
    );
    if role == Role::Server {
        announce(&ports);
    }
    let outcome = verbstream_workloads::run(job, role, &mut tx, &mut rx).await?;
    context.end([tx, rx]).map(|()| outcome)
}

/// The server publishes to the client's subscribers, over a Unix socket unless its address is `tcp://`.
pub(crate) async fn run_feed(
    job: &Job,
    role: Role,
    address: &str,
    subscribers: u32,
) -> Result<Outcome> {
    let library = std::mem::ManuallyDrop::new(load()?);
    let context = Zmq::new(&library)?;
    if role == Role::Client {
        let subscribe =
            |_| context.socket(SUB, &[(SUBSCRIBE, &[])], ("zmq_connect", address), job.size);
        let mut sockets = (0..subscribers).map(subscribe).collect::<Result<Vec<_>>>()?;
        let outcome = fan_out::subscribe(job, &mut sockets).await?;
        return context.end(sockets).map(|()| outcome);
    }
    let address = match address.strip_prefix("shm://") {
        Some(name) => format!("ipc://@{name}"),
        None => format!("tcp://127.0.0.1:{}", free_port()?),
    };
    let on = &1_i32.to_ne_bytes()[..];
    let mut tx = context.socket(
        XPUB,
        &[(XPUB_VERBOSE, on), (XPUB_NODROP, on)],
        ("zmq_bind", &address),
        job.size,
    )?;
    announce(address);
    for _ in 0..subscribers {
        tx.receive(1, |_| {}).await?;
    }
    let outcome = fan_out::publish(job, &mut tx).await?;
    // A Unix socket that closes sooner loses what its subscriber has not read.
    tx.receive(1, |_| {}).await?;
    context.end([tx]).map(|()| outcome)
}

/// A context, by its address, since a pointer may not cross an await.
struct Zmq<'a>(&'a Library, usize);

impl<'a> Zmq<'a> {
    fn new(library: &'a Library) -> Result<Self> {
        // SAFETY: this is its signature in zmq.h.
        Ok(Self(library, unsafe {
            library.get::<unsafe extern "C" fn() -> Handle>(b"zmq_ctx_new")?()
        } as usize))
    }

    /// `attach` is the call that binds or connects.
    fn socket(
        &self,
        kind: c_int,
        options: &[(c_int, &[u8])],
        (attach, endpoint): (&str, &str),
        size: usize,
    ) -> Result<Socket> {
        let Self(library, context) = *self;
        // SAFETY: these are the signatures of zmq.h, and each call gets a live context or socket.
        unsafe {
            let handle = library
                .get::<unsafe extern "C" fn(Handle, c_int) -> Handle>(b"zmq_socket")?(
                context as Handle,
                kind,
            );
            let set = library
                .get::<unsafe extern "C" fn(Handle, c_int, *const u8, usize) -> c_int>(
                    b"zmq_setsockopt",
                )?;
            let attach = library
                .get::<unsafe extern "C" fn(Handle, *const c_char) -> c_int>(attach.as_bytes())?;
            let is_set = options
                .iter()
                .all(|&(option, value)| set(handle, option, value.as_ptr(), value.len()) == 0);
            ensure!(
                is_set && attach(handle, CString::new(endpoint)?.as_ptr()) == 0,
                "libzmq: {}",
                io::Error::last_os_error()
            );
            Ok(Socket {
                handle,
                send: *library.get(b"zmq_send")?,
                receive: *library.get(b"zmq_recv")?,
                buffer: vec![0; size.max(64)],
            })
        }
    }

    /// Waits until all was sent.
    fn end(self, sockets: impl IntoIterator<Item = Socket>) -> Result<()> {
        // SAFETY: each handle is live, and not used again.
        let end = |name: &[u8], handle| unsafe {
            self.0.get::<unsafe extern "C" fn(Handle) -> c_int>(name).map(|end| _ = end(handle))
        };
        sockets.into_iter().try_for_each(|socket| end(b"zmq_close", socket.handle))?;
        Ok(end(b"zmq_ctx_term", self.1 as Handle)?)
    }
}

impl Tx for Socket {
    type Error = io::Error;

    async fn send(&mut self, message: &[u8]) -> io::Result<()> {
        // SAFETY: `zmq_send` only reads that many bytes.
        let sent =
            unsafe { (self.send)(self.handle, message.as_ptr().cast_mut(), message.len(), 0) };
        if sent < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

impl Rx for Socket {
    async fn receive(&mut self, _: usize, mut read: impl FnMut(&[u8])) -> Result<()> {
        // SAFETY: `zmq_recv` writes at most that many bytes.
        let len =
            unsafe { (self.receive)(self.handle, self.buffer.as_mut_ptr(), self.buffer.len(), 0) };
        let len = usize::try_from(len).map_err(|_| io::Error::last_os_error())?;
        read(self.buffer.get(..len).context("a message was too long")?);
        Ok(())
    }
}
