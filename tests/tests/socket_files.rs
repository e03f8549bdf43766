//! `shm+unix://`, and the users that shared memory admits (promise 8).

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;
use tokio::process::Command;
use verbstream::{Addr, Config, Connection, ErrorKind, Listener};
use verbstream_tests::*;

const PEER: &str = env!("CARGO_BIN_EXE_peer");

/// A folder, and the path and address of a socket in it.
fn place() -> (TempDir, PathBuf, String) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("an agent.sock");
    let addr = format!("shm+unix://{}", path.display());
    (folder, path, addr)
}

async fn expect_a_client(listener: &Listener) {
    let mut client = Connection::connect(listener.local_addr()).await.unwrap();
    queue(client.split().1, 0..3).await;
    expect_numbers(listener.accept().await.unwrap().split().0, 0..3).await;
}

#[test]
fn a_peer_in_other_namespaces_needs_the_socket_file() {
    run(Flavor::CurrentThread, async {
        let contained = |addr: Addr| {
            let mut command = Command::new("unshare");
            command.args(["--user", "--map-user=1000", "--net", "--pid", "--kill-child", PEER]);
            command.args([&addr.to_string(), "send=3"]);
            command
        };
        let named = Transport::Shm.listen().await;
        let report = Peer::start(&mut contained(named.local_addr())).await.report;
        assert!(report.contains("network namespace") && report.contains("shm+unix://"), "{report}");

        let (_folder, _, addr) = place();
        let listener = Listener::bind(&addr).await.unwrap();
        let peer = Peer::start(&mut contained(listener.local_addr())).await;
        assert_eq!(peer.report, "ok");
        let mut server = listener.accept().await.unwrap();
        let cred = server.peer_info().cred().unwrap();
        assert_eq!(cred.uid(), geteuid().as_raw());
        // Killing `unshare` would close the peer's input first, and let it end in order.
        let pid = Pid::from_raw(cred.pid().unwrap().cast_signed()).unwrap();
        kill_process(pid, Signal::KILL).unwrap();
        expect_numbers(server.split().0, 0..3).await;
        assert_eq!(server.split().0.recv().await.unwrap_err().kind(), ErrorKind::PeerLost);
    });
}

#[test]
fn a_dead_listeners_file_is_replaced_and_a_live_ones_is_not() {
    run(Flavor::CurrentThread, async {
        let (_folder, path, addr) = place();
        // A socket that no process has, as a killed listener leaves.
        mknodat(CWD, &path, FileType::Socket, Mode::RWXU, 0).unwrap();
        let refused = Connection::connect(&addr).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);
        let listener = Listener::bind(&addr).await.unwrap();
        assert_error(&Listener::bind(&addr).await.unwrap_err(), ErrorKind::AddrInUse, &[&addr]);
        expect_a_client(&listener).await;
    });
}

#[test]
fn a_listener_removes_its_own_file_and_no_other() {
    run(Flavor::CurrentThread, async {
        let (_folder, path, addr) = place();
        let first = Listener::bind(&addr).await.unwrap();
        fs::remove_file(&path).unwrap();
        let second = Listener::bind(&addr).await.unwrap();
        drop(first);
        expect_a_client(&second).await;
        drop(second);
        assert!(!path.exists());
        let error = Connection::connect(&addr).await.unwrap_err();
        assert_error(&error, ErrorKind::ConnectionRefused, &[&addr, "listener"]);
    });
}

#[test]
fn what_is_not_a_socket_is_left_alone() {
    run(Flavor::CurrentThread, async {
        let (folder, path, addr) = place();
        let target = folder.path().join("kept");
        fs::write(&target, "precious").unwrap();
        symlink(&target, &path).unwrap();
        for addr in [addr, format!("shm+unix://{}", target.display())] {
            assert_error(
                &Listener::bind(addr).await.unwrap_err(),
                ErrorKind::AddrInUse,
                &["not a socket"],
            );
        }
        assert_eq!(fs::read_to_string(path).unwrap(), "precious");
        let nowhere = format!("shm+unix://{}/missing/socket", folder.path().display());
        assert_error(
            &Listener::bind(nowhere).await.unwrap_err(),
            ErrorKind::InvalidAddress,
            &["folder"],
        );
    });
}

#[test]
fn a_bad_path_is_refused_with_its_cause() {
    let long = "x".repeat(108);
    for (path, cause) in [("", "107"), (&long, "107"), ("/run/", "slash"), ("~/a.sock", "~")] {
        let error = format!("shm+unix://{path}").parse::<Addr>().unwrap_err();
        assert!(error.to_string().rsplit_once("\": ").unwrap().1.contains(cause), "{error}");
    }
    let addr: Addr = " SHM+UNIX:///run/a.sock\r\n".parse().unwrap();
    assert_eq!(addr.to_string(), "shm+unix:///run/a.sock");
}

#[test]
#[ignore = "needs an RDMA device lab, where it is root and can become another user"]
fn two_users_connect_only_if_each_admits_the_other() {
    run(Flavor::CurrentThread, async {
        let (folder, _, file) = place();
        fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755)).unwrap();
        for addr in [file, Transport::Shm.free_address()] {
            let listener = Config::new().allow_uids([1000]).listen(&addr).await.unwrap();
            for refused in [["user=1001", "allow=0"], ["user=1000", "allow=5"]] {
                let report = Peer::start(Command::new(PEER).arg(&addr).args(refused)).await.report;
                assert!(
                    report.starts_with("PermissionDenied") && report.contains("allow_uids"),
                    "{report}"
                );
            }
            let admitted = [&addr, "user=1000", "allow=0", "send=3"];
            let _peer = Peer::start(Command::new(PEER).args(admitted)).await;
            let mut server = listener.accept().await.unwrap();
            assert_eq!(server.peer_info().cred().unwrap().uid(), 1000);
            expect_numbers(server.split().0, 0..3).await;
            assert_eq!(server.split().0.stats().copied, 3, "that user could change what we read");

            let listener = Config::new()
                .allow_uids([1000])
                .copy_payloads(false)
                .listen(Transport::Shm.free_address())
                .await
                .unwrap();
            let _trusted = Peer::start(
                Command::new(PEER).arg(listener.local_addr().to_string()).args(&admitted[1..]),
            )
            .await;
            let mut server = End::from(listener.accept().await.unwrap());
            expect_numbers(&mut server.rx, 0..3).await;
            assert_eq!(server.rx.stats().copied, 0);
        }
    });
}

#[test]
fn listeners_in_one_folder_can_replace_their_files_at_once() {
    let (folder, start) = (tempfile::tempdir().unwrap(), std::sync::Barrier::new(4));
    let failures = |name: &str| {
        let (path, runtime) = (
            folder.path().join(name),
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(),
        );
        let fails = |_: &u32| {
            drop(std::os::unix::net::UnixListener::bind(&path));
            start.wait();
            runtime
                .block_on(verbstream::Listener::bind(format!("shm+unix://{}", path.display())))
                .is_err()
        };
        (0..300).filter(fails).count()
    };
    let failed = std::thread::scope(|scope| {
        ["a", "b", "c", "d"].map(|name| scope.spawn(|| failures(name))).map(|it| it.join().unwrap())
    });
    assert_eq!(failed, [0; 4]);
}
