//! What the machine may lack or forbid: libraries, a device, locked memory, the same user
//! (promises 7 and 8).

use std::fs;
use std::path::Path;

use tokio::process::Command;
use verbstream::{Connection, ErrorKind, Listener};
use verbstream_tests::*;

const PEER: &str = env!("CARGO_BIN_EXE_peer");
const NOBODY: &str = "user=65534";

fn peer_of(transport: Transport, listener: &Listener) -> Command {
    Peer::command(PEER, transport, &listener.local_addr())
}

#[track_caller]
fn assert_reports(peer: &Peer, kind: ErrorKind, mentions: &[&str]) {
    assert!(peer.report.starts_with(&format!("{kind:?}: ")), "{}", peer.report);
    for mention in mentions {
        assert!(peer.report.contains(mention), "`{mention}` is missing from: {}", peer.report);
    }
}

#[test]
fn without_the_libraries_shm_works_and_rdma_names_the_package() {
    run(Flavor::CurrentThread, async {
        // The loader finds these empty files first, and gives up.
        let libraries = Path::new(env!("CARGO_TARGET_TMPDIR")).join("empty-libraries");
        fs::create_dir_all(&libraries).unwrap();
        for name in ["libibverbs.so.1", "librdmacm.so.1"] {
            fs::write(libraries.join(name), "").unwrap();
        }

        let listener = Transport::Shm.listen().await;
        let mut shm = peer_of(Transport::Shm, &listener);
        assert_eq!(Peer::start(shm.env("LD_LIBRARY_PATH", &libraries)).await.report, "ok");

        let mut rdma = Command::new(PEER);
        let peer = Peer::start(rdma.arg("rdma://127.0.0.1:7").env("LD_LIBRARY_PATH", &libraries));
        assert_reports(&peer.await, ErrorKind::LibraryMissing, &["libibverbs", "install"]);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn an_address_with_no_device_says_where_to_look() {
    run(Flavor::CurrentThread, async {
        let error = Connection::connect("rdma://127.0.0.1:7").await.unwrap_err();
        assert_error(&error, ErrorKind::NoDevice, &["127.0.0.1", "rdma link"]);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_defaults_fit_in_half_of_an_unprivileged_users_locked_memory() {
    run(Flavor::CurrentThread, async {
        let listener = Transport::Rdma.listen().await;
        let mut command = peer_of(Transport::Rdma, &listener);
        let peer = Peer::start(command.args(["send=3", &format!("memlock={}", 4 * MIB), NOBODY]));
        let peer = peer.await;
        assert_eq!(peer.report, "ok");
        let mut server = End::from(listener.accept().await.unwrap());
        expect_numbers(&mut server.rx, 0..3).await;
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn too_little_locked_memory_names_the_limit_and_how_to_raise_it() {
    run(Flavor::CurrentThread, async {
        let listener = Transport::Rdma.listen().await;
        for limit in ["65536", "0"] {
            let mut command = peer_of(Transport::Rdma, &listener);
            let peer = Peer::start(command.args([&format!("memlock={limit}"), NOBODY])).await;
            assert_reports(&peer, ErrorKind::LockedMemory, &[limit, "ulimit -l"]);
        }
    });
}

#[test]
#[ignore = "needs an RDMA device lab, where it is root and can become another user"]
fn shm_admits_only_the_same_user() {
    run(Flavor::CurrentThread, async {
        let listener = Transport::Shm.listen().await;
        let stranger = Peer::start(peer_of(Transport::Shm, &listener).arg(NOBODY)).await;
        assert_reports(&stranger, ErrorKind::PermissionDenied, &["user"]);

        let _friend = Peer::start(peer_of(Transport::Shm, &listener).arg("send=1")).await;
        let mut server = End::from(listener.accept().await.unwrap());
        expect_numbers(&mut server.rx, 0..1).await;
    });
}

#[test]
fn shm_refuses_to_work_where_other_users_read_as_this_one() {
    run(Flavor::CurrentThread, async {
        let listener = Transport::Shm.listen().await;
        let within = |mapping: &str, program: &str| {
            let mut command = Command::new("unshare");
            command.args(["--user", mapping, program]);
            command
        };
        let addr = listener.local_addr().to_string();
        for ambiguous in ["--", "--map-user=65534"] {
            let client = Peer::start(within(ambiguous, PEER).arg(&addr)).await;
            assert_reports(&client, ErrorKind::PermissionDenied, &["user namespace"]);

            let mut server = within(ambiguous, env!("CARGO_BIN_EXE_shm-peer"));
            server.args([&Transport::Shm.free_address(), "listen"]);
            // It exits when its input closes.
            let (input, _open) = std::io::pipe().unwrap();
            let said = server.stdin(input).kill_on_drop(true).output().await.unwrap().stderr;
            assert!(String::from_utf8_lossy(&said).contains("user namespace"));
        }
        assert_eq!(Peer::start(within("--map-user=1000", PEER).arg(&addr)).await.report, "ok");
    });
}
