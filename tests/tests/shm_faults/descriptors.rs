//! A peer that misuses the descriptors which the two ends share.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::fs::SealFlags;

use verbstream::ErrorKind;
use verbstream_proto::{Control, Refusal};
use verbstream_tests::*;

use crate::handshakes::assert_refused;
use crate::host::{Host, Shape};
use crate::rogue::*;

in_both_shapes!(
    a_peer_that_never_reads_its_wake_ups_blocks_no_send,
    another_kind_of_descriptor_is_refused_as_memory,
    a_descriptor_whose_closing_blocks_holds_up_nobody,
);

/// They are several times what its socket holds.
async fn a_peer_that_never_reads_its_wake_ups_blocks_no_send(shape: Shape) {
    let mut host = Host::start(shape, narrow()).await;
    let (rogue, tx) = (Rogue::connect(&host.addr).await, host.admit().await);
    for n in 0..BLOCKS - 1 {
        put(&rogue.inbound, DATA_BELL, 1);
        tx.send(&numbered(n)).await.unwrap();
    }
    assert_eq!(tx.stats().doorbells, BLOCKS - 1);
    host.assert_unharmed().await;
}

async fn another_kind_of_descriptor_is_refused_as_memory(shape: Shape) {
    let mut host = Host::start(shape, narrow()).await;

    let cases: [(_, OwnedFd); 3] = [
        ("a pipe", std::io::pipe().unwrap().1.into()),
        ("a socket", std::os::unix::net::UnixStream::pair().unwrap().0.into()),
        ("a file", tempfile::tempfile().unwrap().into()),
    ];
    for (case, descriptor) in cases {
        let socket = dial(&host.addr);
        shm_socket::send_hello(&socket, &HELLO.encode(), &[descriptor.as_fd()]);
        assert_eq!(assert_refused(socket, case).await, Refusal::Incompatible);
    }
    host.assert_unharmed().await;
}

/// The last close of the first socket blocks for as long as the second is kept.
fn lingering() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    stream.set_nonblocking(true).unwrap();
    while stream.write(&[0; 64 * KIB]).is_ok() {}
    rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::from_secs(60))).unwrap();
    (stream, listener.accept().unwrap().0)
}

async fn a_descriptor_whose_closing_blocks_holds_up_nobody(shape: Shape) {
    let mut host = Host::start(shape, narrow()).await;
    let (memory, mut kept) = (memory(MEMORY_LEN, SealFlags::SHRINK), Vec::new());
    // The host runs on this thread, so its copy is the last.
    let mut pass = |socket: &_, bytes: &[u8], count: usize| {
        let (stream, other_end) = lingering();
        shm_socket::send_hello(socket, bytes, &[stream.as_fd(), memory.as_fd()][..count]);
        kept.push(other_end);
    };
    for count in [1, 2] {
        let socket = dial(&host.addr);
        pass(&socket, &HELLO.encode(), count);
        pass(&socket, b"never read", 1);
        assert_refused(socket, "a lingering socket").await;
    }
    let (rogue, tx) = (Rogue::connect(&host.addr).await, host.admit().await);
    pass(&rogue.socket, &Control::default().encode(), 1);
    pass(&rogue.socket, b"never read", 1);
    assert_error(&host.outcome(|_| {}).await.unwrap_err(), ErrorKind::Protocol, &["descriptors"]);
    drop(tx);
    host.assert_unharmed().await;
}
