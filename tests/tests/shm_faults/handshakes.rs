//! Clients that must never become peers.

use std::io::Read;
use std::os::unix::net::{UnixListener, UnixStream};
use std::pin::pin;
use std::thread;
use std::time::Duration;

use rustix::fs::SealFlags;
use rustix::process::Uid;
use tokio::task::spawn_blocking;
use verbstream::{Config, ErrorKind};
use verbstream_proto::{HELLO_LEN, HandshakeError, Hello, Refusal};
use verbstream_tests::*;

use crate::host::{Host, Shape};
use crate::rogue::{HELLO, MEMORY_LEN, dial, greet};

in_both_shapes!(
    a_client_that_never_says_hello_is_dropped_and_holds_up_nobody,
    a_broken_hello_or_unsafe_memory_is_refused,
    #[ignore = "needs an RDMA device lab, where it is root and can become another user"]
    the_listener_itself_refuses_another_user,
    #[ignore = "needs an RDMA device lab, where it is root and can become another user"]
    another_user_is_refused_though_the_socket_names_our_own,
);

imitate_gvisor!();

pub(crate) async fn assert_refused(mut socket: UnixStream, case: &str) -> Refusal {
    let mut answer = [0; HELLO_LEN];
    let read = spawn_blocking(move || socket.read_exact(&mut answer).map(|()| answer));
    match Hello::decode(&read.await.unwrap().unwrap()) {
        Err(HandshakeError::Refused(refusal)) => refusal,
        other => panic!("{case}: the answer was {other:?}"),
    }
}

/// The next peer that the host hears of is a sound one.
async fn assert_admits_only_the_next(host: &mut Host) -> End {
    let mut client = End::from(narrow().connect(&host.addr).await.unwrap());
    queue(&host.admit().await, 0..1).await;
    expect_numbers(&mut client.rx, 0..1).await;
    host.assert_unharmed().await;
    client
}

async fn a_client_that_never_says_hello_is_dropped_and_holds_up_nobody(shape: Shape) {
    let config = narrow().max_peers(2).handshake_timeout(Duration::from_secs(2));
    let mut host = Host::start(shape, config).await;
    let silent = [(); 8].map(|()| dial(&host.addr));
    drop(dial(&host.addr));
    let _client = assert_admits_only_the_next(&mut host).await;
    let hung_up = spawn_blocking(|| silent.map(|mut socket| socket.read(&mut [0]).unwrap()));
    assert_eq!(hung_up.await.unwrap(), [0; 8]);
}

async fn a_broken_hello_or_unsafe_memory_is_refused(shape: Shape) {
    let mut host = Host::start(shape, narrow().max_peers(2)).await;
    let (sound, deep) = (HELLO.encode(), Hello { depth: 1 << 20, ..HELLO }.encode());
    let cases = [
        ("half a hello", &sound[..16], MEMORY_LEN, SealFlags::SHRINK),
        ("too deep a window", &deep, MEMORY_LEN, SealFlags::SHRINK),
        ("less memory than its window", &sound, MEMORY_LEN - 4096, SealFlags::SHRINK),
        ("memory that can shrink", &sound, MEMORY_LEN, SealFlags::GROW),
        ("memory that cannot be written", &sound, MEMORY_LEN, SealFlags::SHRINK | SealFlags::WRITE),
    ];
    for (case, hello, len, seals) in cases {
        let socket = dial(&host.addr);
        greet(&socket, hello, len, seals);
        assert_refused(socket, case).await;
    }
    let socket = dial(&host.addr);
    shm_socket::send_hello(&socket, &sound, &[]);
    assert_refused(socket, "no memory").await;
    assert_admits_only_the_next(&mut host).await;
}

/// The library's own client would refuse the listener first.
async fn the_listener_itself_refuses_another_user(shape: Shape) {
    let mut host = Host::start(shape, narrow()).await;
    let addr = host.addr.clone();
    let stranger = thread::spawn(move || {
        rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
        let socket = dial(&addr);
        greet(&socket, &HELLO.encode(), MEMORY_LEN, SealFlags::SHRINK);
        socket
    });
    assert_eq!(assert_refused(stranger.join().unwrap(), "another user").await, Refusal::OtherUser);
    assert_admits_only_the_next(&mut host).await;
}

async fn another_user_is_refused_though_the_socket_names_our_own(shape: Shape) {
    IS_GVISOR.set(true);
    the_listener_itself_refuses_another_user(shape).await;
}

#[test]
fn a_client_waits_for_room_in_the_backlog() {
    run(Flavor::CurrentThread, async {
        let addr = Transport::Shm.free_address().to_string();
        let listener = UnixListener::bind_addr(&shm_socket::address(&addr)).unwrap();
        rustix::net::listen(&listener, 0).unwrap();
        let _first = UnixStream::connect_addr(&listener.local_addr().unwrap()).unwrap();

        let hasty = Config::new().handshake_timeout(Duration::from_millis(20));
        let error = hasty.connect(&*addr).await.unwrap_err();
        assert_error(&error, ErrorKind::TimedOut, &["handshake_timeout"]);

        let mut connect = pin!(verbstream::Connection::connect(&*addr));
        assert!(futures::poll!(&mut connect).is_pending());
        let hang_up_on_both = spawn_blocking(move || listener.incoming().take(2).count());
        assert_eq!(connect.await.unwrap_err().kind(), ErrorKind::PeerLost);
        assert_eq!(hang_up_on_both.await.unwrap(), 2);
    });
}
