//! `publish`, and `recv --connect`.

use crate::run::{run, shm, start};

#[test]
fn every_subscriber_gets_the_whole_input() {
    let input = String::from_iter((0..5000).map(|n| format!("{n}\n")));
    for addr in [shm(), "tcp://127.0.0.1:0".to_owned()] {
        let mut publisher =
            start(&format!("publish {addr} --lines --subscribers 2")).feed(input.clone());
        let addr = publisher.address();
        for subscriber in [(); 2].map(|()| start(&format!("recv --connect {addr} --lines"))) {
            assert!(subscriber.finish().assert(0, "").stdout == input.as_bytes());
        }
        publisher.finish().assert(0, "");
    }
}

#[test]
fn a_subscriber_that_never_reads_is_evicted_and_told_why() {
    let mut publisher =
        start(&format!("publish {} --subscribers 1 --on-lag 100ms", shm())).feed(vec![0; 8 << 20]);
    let subscriber = start(&format!("recv --connect {}", publisher.address()));
    publisher.finish().assert(0, "--on-lag");
    subscriber.finish().assert(4, "a window behind");
    run("publish shm://unused --on-lag sometimes").assert(2, "wait, skip");
}
