//! A client that writes by hand what `docs/internals/wire-formats.md` describes, and what it forbids.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use rustix::fs::{self, MemfdFlags, SealFlags};
use tokio::task::spawn_blocking;
use verbstream::Addr;
use verbstream_proto::{
    CONTROL_LEN, Control, HELLO_LEN, Hello, MAX_CONTEXTS, PoolMessage, lone_message_tag,
};
use verbstream_tests::*;

/// In each ring of a [`narrow`] window.
pub(crate) const BLOCKS: u64 = 2048;
pub(crate) const DATA_BELL: u64 = 0;
pub(crate) const OPEN_CONTEXTS: u64 = 256;
/// The offsets of the first ring's parts.
pub(crate) const CREDIT: u64 = 2560;
pub(crate) const END: u64 = CREDIT + 128;
pub(crate) const WORDS: u64 = CREDIT + 256;
pub(crate) const PAYLOAD: u64 = WORDS + 8 * BLOCKS;
pub(crate) const RING_LEN: u64 = 256 + 72 * BLOCKS + if BLOCKS >= 1024 { 32 << 10 } else { 0 };
pub(crate) const MEMORY_LEN: u64 = CREDIT + MAX_CONTEXTS as u64 * RING_LEN;

pub(crate) const HELLO: Hello = Hello::new(8, MIB);

pub(crate) struct Rogue {
    pub(crate) socket: UnixStream,
    /// What the host reads.
    pub(crate) outbound: File,
    /// What the host writes.
    pub(crate) inbound: File,

    position: u64,
}

pub(crate) fn dial(addr: &Addr) -> UnixStream {
    UnixStream::connect_addr(&shm_socket::address(&addr.to_string())).unwrap()
}

pub(crate) fn memory(len: u64, seals: SealFlags) -> File {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let memory = File::from(fs::memfd_create("rogue", flags).unwrap());
    memory.set_len(len).unwrap();
    fs::fcntl_add_seals(&memory, seals).unwrap();
    memory
}

/// Sends `hello` with new memory of this length and these seals, and gives that.
pub(crate) fn greet(socket: &UnixStream, hello: &[u8], len: u64, seals: SealFlags) -> File {
    let memory = memory(len, seals);
    shm_socket::send_hello(socket, hello, &[memory.as_fd()]);
    memory
}

pub(crate) fn put(memory: &File, offset: u64, word: u64) {
    memory.write_all_at(&word.to_le_bytes(), offset).unwrap();
}

/// The commit word of a record on the first lap.
pub(crate) fn committed(blocks: u64, tag: u64) -> u64 {
    1 << 58 | blocks << 42 | tag
}

impl Rogue {
    /// Makes a sound handshake with a [`narrow`] listener.
    pub(crate) async fn connect(addr: &Addr) -> Self {
        Self::offering(addr, 0).await
    }

    pub(crate) async fn offering(addr: &Addr, pool_len: usize) -> Self {
        let socket = dial(addr);
        let handshake = spawn_blocking(move || {
            let inbound = greet(
                &socket,
                &Hello { pool_len, ..HELLO }.encode(),
                MEMORY_LEN,
                SealFlags::SHRINK,
            );
            let (_, outbound) = shm_socket::receive_hello::<HELLO_LEN>(&socket);
            put(&outbound, OPEN_CONTEXTS, 1);
            Self { socket, outbound, inbound, position: 0 }
        });
        handshake.await.unwrap()
    }

    /// Writes the next record of the first lap, and wakes the host.
    pub(crate) fn commit(&mut self, blocks: u64, tag: u64, body: &[u8]) {
        self.outbound.write_all_at(body, PAYLOAD + 64 * self.position).unwrap();
        put(&self.outbound, WORDS + 8 * self.position, committed(blocks, tag));
        self.position += blocks;
        self.wake_host();
    }

    pub(crate) fn send(&mut self, n: u64) {
        self.commit(1, lone_message_tag(8), &numbered(n));
    }

    pub(crate) fn wake_host(&self) {
        put(&self.outbound, DATA_BELL, 0);
        // The host may have hung up on a lie.
        let _ = (&self.socket).write_all(&Control::default().encode());
    }

    /// Asks for a loan window of `len` bytes, and waits for the answer.
    pub(crate) async fn ask_for_loan_window(&self, len: usize) {
        let (mut socket, mut control) = (self.socket.try_clone().unwrap(), Control::default());
        control.pool = Some(PoolMessage::Request(len));
        socket.write_all(&control.encode()).unwrap();
        let answer = spawn_blocking(move || {
            while !matches!(control.pool, Some(PoolMessage::Answer(_))) {
                let mut bytes = [0; CONTROL_LEN];
                socket.read_exact(&mut bytes).unwrap();
                control = Control::decode(&bytes).unwrap();
            }
        });
        answer.await.unwrap();
    }
}
