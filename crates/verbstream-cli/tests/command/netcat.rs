//! `send` and `recv`.

use std::io::{Read, Write};

use crate::run::{run, shm, start, under};

fn bytes_cross_unchanged(addr: &str, sender_options: &str) {
    let input: Vec<u8> =
        (0..3_000_000u32).map(|n| (n.wrapping_mul(0x9e37_79b9) >> 24) as u8).collect();
    let mut receiver = start(&format!("recv {addr}"));
    let sender = start(&format!("send {}{sender_options}", receiver.address())).feed(input.clone());
    assert!(receiver.finish().assert(0, "").stdout == input, "the bytes differ");
    sender.finish().assert(0, "");
}

#[test]
fn bytes_cross_shared_memory_unchanged() {
    bytes_cross_unchanged(&shm(), "");
}

#[test]
fn bytes_cross_tcp_unchanged() {
    bytes_cross_unchanged("tcp://127.0.0.1:0", "");
}

#[test]
fn auto_says_which_transport_it_chose_and_why_no_better() {
    for (scheme, said) in [("auto", "using shm"), ("tcp", "not using shm: the listener does not")] {
        let mut receiver = start(&format!("recv {scheme}://127.0.0.1:0"));
        let addr = receiver.address().replace(scheme, "auto");
        start(&format!("send {addr}")).feed(&b"hello"[..]).finish().assert(0, said);
        assert_eq!(receiver.finish().assert(0, "").stdout, b"hello");
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn bytes_cross_rdma_unchanged() {
    bytes_cross_unchanged("rdma://192.0.2.2:0", " --from 192.0.2.1");
}

fn each_line_is_a_message(addr: &str) {
    let mut receiver = start(&format!("recv --lines --count 4 {addr}"));
    let sender = start(&format!("send --lines {}", receiver.address()))
        .feed(&b"one\r\n\n\xff\xfe\nlast"[..]);
    assert_eq!(receiver.finish().assert(0, "").stdout, b"one\r\n\n\xff\xfe\nlast\n");
    sender.finish().assert(0, "");
}

#[test]
fn lines_are_udp_packets() {
    each_line_is_a_message("udp://127.0.0.1:0");
}

#[test]
#[ignore = "needs an RDMA device"]
fn lines_are_rdma_datagrams() {
    each_line_is_a_message("rdma-ud://192.0.2.2:0");
}

#[test]
fn an_interrupted_sender_does_not_look_finished() {
    let mut receiver = start(&format!("recv {}", shm()));
    let mut sender = start(&format!("send {}", receiver.address()));
    sender.child.stdin.as_mut().unwrap().write_all(b"half").unwrap();
    receiver.child.stdout.as_mut().unwrap().read_exact(&mut [0; 4]).unwrap();
    sender.interrupt();
    sender.finish().assert(130, "");
    receiver.finish().assert(4, "without an end mark");
}

#[test]
fn a_sender_whose_input_fails_does_not_look_finished() {
    let mut receiver = start(&format!("recv {}", shm()));
    let from_a_folder = ["sh", "-c", r#"exec "$0" "$@" </"#];
    let sender = under(&from_a_folder, &format!("send {}", receiver.address()));
    sender.finish().assert(1, "cannot read the input");
    receiver.finish().assert(4, "without an end mark");
}

#[test]
fn a_line_that_is_too_long_is_named_and_those_before_it_arrive() {
    let mut receiver = start(&format!("recv --lines {}", shm()));
    let input = [&b"fits\n"[..], &vec![b'x'; (16 << 20) + 1]].concat();
    start(&format!("send --lines {}", receiver.address())).feed(input).finish().assert(2, "line 2");
    assert_eq!(receiver.finish().assert(4, "").stdout, b"fits\n");
}

#[test]
fn a_closed_pipe_ends_the_receiver_quietly_and_fails_the_sender() {
    let mut receiver = start(&format!("recv {}", shm()));
    drop(receiver.child.stdout.take());
    let sender = start(&format!("send {}", receiver.address())).feed(vec![0; 20 << 20]);
    assert_eq!(receiver.finish().assert(0, "").stderr, "");
    sender.finish().assert(4, "peer");
}

#[test]
fn of_senders_at_once_only_one_whose_line_was_written_succeeds() {
    for addr in ["tcp://127.0.0.1:0", &shm()].repeat(10) {
        let mut receiver = start(&format!("recv --lines {addr}"));
        let send = format!("send --lines {}", receiver.address());
        let senders =
            [b'1', b'2', b'3', b'4', b'5', b'6'].map(|line| (line, start(&send).feed([line])));
        let succeeded = senders
            .map(|(line, sender)| (sender.finish().status == Some(0)).then_some([line, b'\n']));
        assert_eq!(
            receiver.finish().assert(0, "").stdout,
            Vec::from_iter(succeeded.into_iter().flatten().flatten())
        );
    }
}

#[test]
fn a_sender_succeeds_only_if_all_of_its_input_was_written() {
    let to_a_full_disk = ["sh", "-c", r#"exec "$0" "$@" >/dev/full"#];
    for (prefix, count, status) in [(&[][..], 3, 0), (&[], 2, 4), (&to_a_full_disk, 9, 4)] {
        for addr in ["tcp://127.0.0.1:0", &shm()] {
            let mut receiver = under(prefix, &format!("recv --lines --count {count} {addr}"));
            start(&format!("send --lines {}", receiver.address()))
                .feed(&b"a\nb\nc"[..])
                .finish()
                .assert(status, "");
            receiver.finish();
        }
    }
}

#[test]
fn the_exit_status_tells_a_mistake_from_an_absent_peer() {
    run("send sctp://127.0.0.1:1").assert(2, "scheme");
    run("send udp://127.0.0.1:9 --interface none").assert(2, "--interface is \"none\"");
    run("send pcap://file").assert(2, "only be read");
    run(&format!("send {}", shm())).assert(4, "start the listener first");
}
