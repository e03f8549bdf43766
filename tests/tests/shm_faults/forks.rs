//! Peers whose socket outlives the process that used it. The test plays the one that inherits it.
#![allow(unsafe_code)]

use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use rustix::fs::SealFlags;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use tokio::io::AsyncReadExt;
use tokio::task::spawn_blocking;
use tokio::time::{self, Instant, timeout};
use verbstream::ErrorKind;
use verbstream_proto::HELLO_LEN;
use verbstream_tests::*;

use crate::host::{Host, Shape};
use crate::rogue::{HELLO, MEMORY_LEN, dial, memory};

in_both_shapes!(
    a_death_is_noticed_while_another_process_has_the_socket,
    a_peer_lives_on_in_a_process_that_serves_its_socket,
);

/// The clock is paused for these waits.
const LONG: Duration = Duration::from_secs(60);

/// A process that has done one thing and stopped. Dropping it kills it.
struct Child(Pid);

impl Child {
    /// `work` must neither allocate nor lock.
    fn after(work: impl FnOnce()) -> Self {
        // SAFETY: the child makes only system calls, and never returns.
        let pid = unsafe {
            let pid = libc::fork();
            if pid == 0 {
                work();
                // Those of the other tests.
                (0..1024).for_each(|descriptor| _ = libc::close(descriptor));
                libc::raise(libc::SIGSTOP);
                libc::_exit(0);
            }
            Pid::from_raw(pid).unwrap()
        };
        waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
        Self(pid)
    }

    fn greeting(socket: &UnixStream) -> Self {
        let memory = memory(MEMORY_LEN, SealFlags::SHRINK);

        Self::after(|| shm_socket::send_hello(socket, &HELLO.encode(), &[memory.as_fd()]))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        kill_process(self.0, Signal::KILL).unwrap();
        waitpid(Some(self.0), WaitOptions::empty()).unwrap();
    }
}

async fn a_death_is_noticed_while_another_process_has_the_socket(shape: Shape) {
    let mut host = Host::start(shape, narrow()).await;
    for dies_in_the_handshake in [false, true] {
        let socket = dial(&host.addr);
        let child = Some(Child::greeting(&socket)).filter(|_| !dies_in_the_handshake);
        let tx = host.admit().await;
        time::pause();
        if child.is_some() {
            assert!(timeout(LONG, host.outcome(|_| {})).await.is_err(), "it is only stopped");
        }
        drop(child);
        let death = Instant::now();
        assert_error(&host.outcome(|_| {}).await.unwrap_err(), ErrorKind::PeerLost, &["exited"]);
        assert!(death.elapsed() < Duration::from_secs(3));
        assert_eq!(tx.send(b"late").await.unwrap_err().kind(), ErrorKind::PeerLost);
        time::resume();
    }
    host.assert_unharmed().await;
}

async fn a_peer_lives_on_in_a_process_that_serves_its_socket(shape: Shape) {
    let mut host = Host::start(shape, narrow()).await;
    let socket = dial(&host.addr);
    let (child, _tx) = (Child::greeting(&socket), host.admit().await);
    drop(child);
    socket.set_nonblocking(true).unwrap();
    let mut socket = tokio::net::UnixStream::from_std(socket).unwrap();
    time::pause();
    let mut heard = Vec::new();
    tokio::select! {
        outcome = host.outcome(|_| {}) => panic!("a live peer gave {outcome:?}"),
        read = timeout(LONG, socket.read_to_end(&mut heard)) => assert!(read.is_err()),
    }
    assert_eq!(host.outcome(|_| {}).await.unwrap_err().kind(), ErrorKind::PeerLost);
}

#[test]
fn a_client_watches_the_process_that_answered_and_not_the_one_that_listened() {
    run(Flavor::CurrentThread, async {
        let addr = Transport::Shm.free_address();
        let listener = UnixListener::bind_addr(&shm_socket::address(&addr)).unwrap();
        // The kernel names the last caller of `listen` as every client's peer.
        drop(Child::after(|| rustix::net::listen(&listener, 1).unwrap()));
        let answer = spawn_blocking(move || {
            let socket = listener.accept().unwrap().0;
            shm_socket::receive_hello::<HELLO_LEN>(&socket);
            (Child::greeting(&socket), socket)
        });
        let mut client = End::from(narrow().connect(&addr).await.unwrap());
        let (child, _socket) = answer.await.unwrap();
        time::pause();
        assert!(timeout(LONG, client.rx.recv()).await.is_err());
        drop(child);
        assert_eq!(client.rx.recv().await.unwrap_err().kind(), ErrorKind::PeerLost);
    });
}
