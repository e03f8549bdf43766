//! `shm://` peers of another version or protocol, or with broken framing (promise 8).

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use tokio::task::spawn_blocking;
use verbstream::{Config, Connection, ErrorKind, Result, TryRecvError};
use verbstream_proto::{CONTROL_LEN, HELLO_LEN, HandshakeError, Hello, Refusal};
use verbstream_tests::*;

/// A listener's side of a handshake, once the client's hello has come.
struct Impostor {
    socket: UnixStream,
    hello: [u8; HELLO_LEN],
    memory: File,
}

impl Impostor {
    /// Connects a client to an impostor, which gives `answer` to its hello.
    async fn meet(config: Config, answer: fn(&mut Self)) -> (Result<Connection>, Self) {
        let addr = Transport::Shm.free_address();
        let listener = UnixListener::bind_addr(&shm_socket::address(&addr)).unwrap();
        let impostor = spawn_blocking(move || {
            let mut impostor = Self::accept(&listener);
            answer(&mut impostor);
            impostor
        });
        (config.connect(addr.as_str()).await, impostor.await.unwrap())
    }

    fn accept(listener: &UnixListener) -> Self {
        let socket = listener.accept().unwrap().0;
        let (hello, memory) = shm_socket::receive_hello(&socket);
        Self { socket, hello, memory }
    }

    /// Answers with the client's own hello and memory, which are surely valid.
    fn mirror(&mut self) {
        shm_socket::send_hello(&self.socket, &self.hello, &[self.memory.as_fd()]);
    }
}

fn assert_connect_fails(answer: fn(&mut Impostor), kind: ErrorKind, mentions: &'static [&str]) {
    run(Flavor::CurrentThread, async move {
        let (connected, _impostor) = Impostor::meet(narrow(), answer).await;
        assert_error(&connected.unwrap_err(), kind, mentions);
    });
}

#[test]
fn a_listener_of_another_version_is_named_with_its_version() {
    let answer = |impostor: &mut Impostor| {
        impostor.hello[4..8].copy_from_slice(&[99, 0, 99, 0]);
        impostor.mirror();
    };
    assert_connect_fails(answer, ErrorKind::Incompatible, &["99", "upgrade"]);
}

#[test]
fn a_listener_of_another_protocol_is_incompatible() {
    let answer = |impostor: &mut Impostor| impostor.socket.write_all(b"220 ready\r\n").unwrap();
    assert_connect_fails(answer, ErrorKind::Incompatible, &["protocol", "address"]);
}

#[test]
fn memory_that_could_shrink_is_refused() {
    let answer = |impostor: &mut Impostor| {
        let len = impostor.memory.metadata().unwrap().len();
        let flags = rustix::fs::MemfdFlags::CLOEXEC;
        impostor.memory = rustix::fs::memfd_create("unsealed", flags).unwrap().into();
        impostor.memory.set_len(len).unwrap();
        impostor.mirror();
    };
    assert_connect_fails(answer, ErrorKind::Protocol, &["unsealed"]);
}

#[test]
fn a_silent_listener_times_out() {
    run(Flavor::CurrentThread, async {
        let config = narrow().handshake_timeout(Duration::from_millis(200));
        let (connected, _impostor) = Impostor::meet(config, |_| {}).await;
        assert_error(&connected.unwrap_err(), ErrorKind::TimedOut, &["handshake_timeout"]);
    });
}

#[test]
fn a_shutdown_that_is_never_acknowledged_times_out() {
    run(Flavor::CurrentThread, async {
        let config = narrow().close_timeout(Duration::from_millis(10));
        let (connected, _impostor) = Impostor::meet(config, Impostor::mirror).await;
        let end = End::from(connected.unwrap());
        assert_error(
            &end.tx.shutdown().await.unwrap_err(),
            ErrorKind::TimedOut,
            &["close_timeout"],
        );
    });
}

#[test]
fn a_malformed_control_message_fails_the_connection() {
    run(Flavor::CurrentThread, async {
        let (connected, mut impostor) = Impostor::meet(narrow(), Impostor::mirror).await;
        let mut end = End::from(connected.unwrap());
        let next = Parked::new(end.rx.recv()).await;
        impostor.socket.write_all(&[0xff; CONTROL_LEN]).unwrap();
        assert_error(&next.woken().await.unwrap_err(), ErrorKind::Protocol, &[]);
        assert_eq!(end.tx.send(b"late").await.unwrap_err().kind(), ErrorKind::Protocol);
    });
}

#[test]
fn noise_in_the_shared_memory_is_an_error_or_stays_in_bounds() {
    run(Flavor::CurrentThread, async {
        let mut caught = 0;
        for seed in 1..100u64 {
            let (connected, impostor) = Impostor::meet(narrow(), Impostor::mirror).await;
            let mut end = End::from(connected.unwrap());
            let len = impostor.memory.metadata().unwrap().len() as usize;
            let noise = patterned(seed.wrapping_mul(0xd134_2543_de82_ef95), len);
            impostor.memory.write_all_at(&noise, 0).unwrap();
            match end.rx.try_next_batch(usize::MAX) {
                Ok(batch) => assert!((&batch).into_iter().all(|m| m.to_vec().len() < len)),
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Failed(e)) if e.kind() == ErrorKind::Protocol => caught += 1,
                Err(error) => panic!("{error}"),
            }
        }
        assert!(caught > 0, "the noise never reached the framing");
    });
}

#[test]
fn a_listener_outlasts_silent_and_foreign_clients() {
    run(Flavor::CurrentThread, async {
        let listener = Transport::Shm.listen().await;
        let addr = shm_socket::address(&listener.local_addr().to_string());
        let _silent = UnixStream::connect_addr(&addr).unwrap();
        let answer = spawn_blocking(move || {
            let (mut foreign, mut answer) = (UnixStream::connect_addr(&addr)?, [0; HELLO_LEN]);
            foreign.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
            foreign.read_exact(&mut answer).map(|()| Hello::decode(&answer))
        });
        let refused = Err(HandshakeError::Refused(Refusal::Incompatible));
        assert_eq!(answer.await.unwrap().unwrap(), refused);

        let client = End::from(Connection::connect(listener.local_addr()).await.unwrap());
        queue(&client.tx, 0..1).await;
        expect_numbers(&mut End::from(listener.accept().await.unwrap()).rx, 0..1).await;
    });
}
