//! TLS, waiting for a listener, and the peer's timeout.

use std::path::Path;
use std::process::Command;

use rustix::process::Signal;

use crate::run::{run, shm, start};

/// Makes `ca`, `other` and, signed by `ca`, `localhost` and `alice`.
fn certificates() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in ["ca", "other", "localhost", "alice"] {
        let mut arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem"
        );
        if !["ca", "other"].contains(&name) {
            arguments += &format!(
                " -CA ca.pem -CAkey ca.key -addext subjectAltName=DNS:{name} -addext basicConstraints=CA:FALSE"
            );
        }
        let made = Command::new("openssl")
            .args(arguments.split(' '))
            .current_dir(&folder)
            .output()
            .unwrap();
        assert!(made.status.success(), "{made:?}");
    }
    folder
}

fn identity(folder: &Path, name: &str) -> String {
    format!("--tls-cert {0}/{name}.pem --tls-key {0}/{name}.key", folder.display())
}

#[test]
fn mutual_tls_lets_in_only_a_client_with_a_certificate() {
    let folder = certificates();
    let (path, at) = (folder.path(), folder.path().display());
    // As an editor on Windows saves it.
    let saved = std::fs::read_to_string(path.join("ca.pem")).unwrap().replace('\n', "\r\n");
    std::fs::write(path.join("ca.pem"), format!("\u{feff}{saved}")).unwrap();
    let mut recv = start(&format!(
        "recv tcp://127.0.0.1:0 {} --tls-ca {at}/ca.pem",
        identity(path, "localhost")
    ));
    let addr = recv.address();
    let send =
        |options: String| start(format!("send {addr} {options}").trim()).feed("hello\n").finish();
    let trusting = format!("--tls-name localhost --tls-ca {at}/ca.pem");
    send(String::new()).assert(4, "--tls-ca");
    send(format!("--tls-ca {at}/ca.pem")).assert(3, "--tls-name");
    send(format!("--tls-name localhost --tls-ca {at}/other.pem")).assert(3, "certificate");
    send(trusting.clone()).assert(3, "certificate");
    send(format!("{trusting} {}", identity(path, "alice"))).assert(0, "");
    let received = recv.finish();
    assert_eq!(received.stdout, b"hello\n");
    assert_eq!(received.stderr.matches("refused a client").count(), 4, "{}", received.stderr);
    assert!(!received.stderr.contains("Config::"), "{}", received.stderr);
}

#[test]
fn an_unusable_pem_file_is_named() {
    let folder = certificates();
    let at = folder.path().display();
    run(&format!("send tcp://127.0.0.1:1 --tls-ca {at}/ca.key"))
        .assert(2, "ca.key\" has no certificate");
    run(&format!("send tcp://127.0.0.1:1 --tls-ca {at}/absent.pem")).assert(2, "cannot be read");
    run(&format!("recv tcp://127.0.0.1:0 --tls-cert {at}/alice.pem --tls-key {at}/ca.key"))
        .assert(2, "its own key");
}

#[test]
fn wait_lets_the_sender_start_first_and_has_an_end() {
    let addr = shm();
    let sender = start(&format!("send {addr} --wait 1m")).feed("early\n");
    let refused = run(&format!("send {addr} --wait 200ms"));
    assert!(refused.status != Some(0) && !refused.stderr.contains("Config::"), "{refused:?}");
    assert_eq!(run(&format!("recv {addr}")).stdout, b"early\n");
    sender.finish().assert(0, "");
}

#[test]
fn peer_timeout_finds_a_stopped_sender() {
    use std::io::{Read, Write};
    use std::process::Stdio;

    let mut recv = start("recv tcp://127.0.0.1:0 --peer-timeout 1s");
    let mut sender = Command::new(crate::run::PROGRAM)
        .args(["send", &recv.address()])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    sender.stdin.as_mut().unwrap().write_all(b"a\n").unwrap();
    recv.child.stdout.as_mut().unwrap().read_exact(&mut [0; 2]).unwrap();
    rustix::process::kill_process(rustix::process::Pid::from_child(&sender), Signal::STOP).unwrap();
    let received = recv.finish();
    sender.kill().unwrap();
    sender.wait().unwrap();
    received.assert(4, "--peer-timeout");
}
