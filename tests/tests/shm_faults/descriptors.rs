//! A peer that misuses the descriptors which the two ends share.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::fs::SealFlags;
use tokio::io::unix::AsyncFd;
use verbstream::ErrorKind;
use verbstream_proto::{Control, Refusal};
use verbstream_tests::*;

use crate::handshakes::assert_refused;
use crate::host::{Host, Shape};
use crate::rogue::*;

in_both_shapes!(
    a_full_and_blocking_eventfd_hides_neither_the_end_nor_a_death,
    a_drained_eventfd_loses_no_wake_up,
    a_peer_with_a_full_and_blocking_eventfd_is_woken_and_blocks_no_send,
    another_kind_of_descriptor_is_refused_as_an_eventfd,
    a_descriptor_whose_closing_blocks_holds_up_nobody,
);

fn jam(mut eventfd: &File) {
    rustix::io::ioctl_fionbio(eventfd, true).unwrap();
    let _ = eventfd.read(&mut [0; 8]);
    eventfd.write_all(&(u64::MAX - 1).to_ne_bytes()).unwrap();
    rustix::io::ioctl_fionbio(eventfd, false).unwrap();
}

async fn a_full_and_blocking_eventfd_hides_neither_the_end_nor_a_death(shape: Shape) {
    let mut host = Host::start(shape, narrow()).await;
    for ends in [false, true] {
        let (mut rogue, _tx) = (Rogue::connect(&host.addr).await, host.admit().await);
        jam(&rogue.wake_host);
        let outcome = Parked::new(host.outcome(|_| panic!("nothing was sent"))).await;
        let mut control = Control::default();
        control.end = ends.then_some(verbstream_proto::Ending::Finished);
        rogue.socket.write_all(&control.encode()).unwrap();
        drop(rogue);
        let expected = if ends { Ok(()) } else { Err(ErrorKind::PeerLost) };
        assert_eq!(outcome.woken().await.map_err(|error| error.kind()), expected);
    }
    host.assert_unharmed().await;
}

async fn a_drained_eventfd_loses_no_wake_up(shape: Shape) {
    let mut host = Host::start(shape, narrow()).await;
    let (mut rogue, _tx) = (Rogue::connect(&host.addr).await, host.admit().await);
    for n in 0..3 {
        let next = Parked::new(host.rx().recv()).await;
        rogue.send(n);
        rogue.wake_host.read_exact(&mut [0; 8]).unwrap();
        assert_eq!(number(&next.woken().await.unwrap().unwrap()), n);
    }
}

#[allow(unsafe_code)]
async fn a_peer_with_a_full_and_blocking_eventfd_is_woken_and_blocks_no_send(shape: Shape) {
    let mut host = Host::start(shape, narrow()).await;
    let (rogue, tx) = (Rogue::connect(&host.addr).await, host.admit().await);
    jam(&rogue.wake_self);
    // SAFETY: the file is borrowed, so it stays open and the same.
    let edges = unsafe { AsyncFd::register(rogue.wake_self.as_fd()) }.unwrap();
    for n in 0..300 {
        edges.readable().await.unwrap().clear_ready();
        put(&rogue.inbound, DATA_BELL, 1);
        tx.send(&numbered(n)).await.unwrap();
    }
    host.assert_unharmed().await;
}

async fn another_kind_of_descriptor_is_refused_as_an_eventfd(shape: Shape) {
    let mut host = Host::start(shape, narrow()).await;
    let memory = memory(MEMORY_LEN, SealFlags::SHRINK);
    let cases: [(_, OwnedFd); 4] = [
        ("a pipe", std::io::pipe().unwrap().1.into()),
        ("a socket", std::os::unix::net::UnixStream::pair().unwrap().0.into()),
        ("a file", tempfile::tempfile().unwrap().into()),
        ("memory", memory.try_clone().unwrap().into()),
    ];
    for (case, descriptor) in cases {
        let socket = dial(&host.addr);
        shm_socket::send_hello(&socket, &HELLO.encode(), &[memory.as_fd(), descriptor.as_fd()]);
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
