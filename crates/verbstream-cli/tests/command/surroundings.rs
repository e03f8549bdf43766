//! What a parent process hands the command: its standard streams, signals and limits.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::Duration;

use rustix::process::Signal;

use crate::packets::write_capture;
use crate::run::{PROGRAM, run, shm, start, under};

/// The command with a non-blocking socket as its input and output, and the socket's other end.
fn on_a_socket(arguments: &str) -> (Child, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    theirs.set_nonblocking(true).unwrap();
    let [input, output] = [theirs.try_clone().unwrap(), theirs].map(OwnedFd::from);
    let mut command = Command::new("timeout");
    command.args(["60", PROGRAM]).args(arguments.split(' ')).stdin(input).stdout(output);
    (command.spawn().unwrap(), ours)
}

/// An address, and a call that gives the length of its next packet.
fn listen() -> (String, impl Fn() -> usize) {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    (format!("udp://{}", socket.local_addr().unwrap()), move || {
        socket.recv(&mut [0; 65536]).unwrap()
    })
}

#[test]
fn size_fills_each_message_from_a_file() {
    let (file, (addr, next)) = (tempfile::NamedTempFile::new().unwrap(), listen());
    fs::write(&file, [0; 70_000]).unwrap();
    let from_file = format!(r#"exec "$0" "$@" <{}"#, file.path().display());
    under(&["sh", "-c", &from_file], &format!("send {addr} --size 30000")).finish().assert(0, "");
    assert_eq!([next(), next(), next()], [30_000, 30_000, 10_000]);
}

#[test]
fn size_sends_what_is_ready_and_record_size_waits_for_the_rest() {
    for (option, expected) in
        [("--size", &[&[10, 5][..], &[7]]), ("--record-size", &[&[10][..], &[10]])]
    {
        let (addr, next) = listen();
        let (mut sender, mut input) = on_a_socket(&format!("send {addr} {option} 10"));
        for (len, packets) in [15, 7].into_iter().zip(expected) {
            input.write_all(&vec![0; len]).unwrap();
            packets.iter().for_each(|&len| assert_eq!(next(), len));
        }
        drop(input);
        assert!(sender.wait().unwrap().success());
        assert!(option == "--size" || next() == 2, "the last bytes are lost");
    }
}

#[test]
fn captures_are_read_from_and_written_to_sockets() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let sent = write_capture(file.path(), 200).concat();
    // Far more than a socket holds.
    let (capture, sent) = (fs::read(&file).unwrap().repeat(50), sent.repeat(50));
    fs::write(&file, &capture).unwrap();

    let addr = format!("pcap://{}", file.path().display());
    for (arguments, expected) in [
        (format!("recv {addr}"), sent.len()),
        (format!("capture {addr} -w /dev/stdout"), capture.len() - 49 * 60),
    ] {
        let (mut child, mut socket) = on_a_socket(&arguments);
        assert_eq!(socket.read_to_end(&mut Vec::new()).unwrap(), expected);
        assert!(child.wait().unwrap().success());
    }

    let mut receiver = start(&format!("recv {}", shm()));
    let (mut replay, mut socket) = on_a_socket(&format!("replay - --fast {}", receiver.address()));
    let received = std::thread::spawn(|| receiver.finish());
    socket.write_all(&capture).unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    assert!(replay.wait().unwrap().success() && received.join().unwrap().stdout == sent);
}

#[test]
fn a_hangup_is_named_unless_it_was_ignored() {
    let mut receiver = start(&format!("recv {}", shm()));
    receiver.address();
    receiver.signal(Signal::HUP);
    receiver.finish().assert(130, "SIGHUP");

    // The shell becomes the command, so its number is the command's.
    let script = r#"trap "" HUP; echo $$; exec "$0" "$@""#;
    let mut receiver = under(&["sh", "-c", script], &format!("recv {}", shm()));
    let (addr, mut id) = (receiver.address(), [0; 16]);
    let len = receiver.child.stdout.as_mut().unwrap().read(&mut id).unwrap();
    let status =
        fs::read_to_string(format!("/proc/{}/status", str::from_utf8(&id[..len]).unwrap().trim()));
    let ignored =
        status.unwrap().lines().find_map(|line| line.strip_prefix("SigIgn:\t").map(str::to_owned));
    assert_eq!(u64::from_str_radix(&ignored.unwrap(), 16).unwrap() & 1, 1);
    start(&format!("send {addr}")).feed("").finish().assert(0, "");
    receiver.finish().assert(0, "");
}

#[test]
fn a_file_size_limit_is_named_and_kills_nothing() {
    let [input, output] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
    write_capture(input.path(), 200);
    let to_file = format!(r#"exec "$0" "$@" >{}"#, output.path().display());
    let arguments = format!("recv pcap://{}", input.path().display());
    under(&["prlimit", "--fsize=1000", "sh", "-c", &to_file], &arguments)
        .finish()
        .assert(1, "ulimit -f");
}

#[test]
fn completions_know_the_options() {
    for shell in ["bash", "zsh", "fish"] {
        let finished = run(&format!("completions {shell}"));
        assert!(String::from_utf8_lossy(&finished.assert(0, "").stdout).contains("record-size"));
    }
}
