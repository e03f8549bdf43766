//! Queues on loopback.

use std::net::SocketAddr;
use std::ops::Range;

use verbstream::{Config, RecvQueue, SendQueue, UdpPath};
use verbstream_tests::*;

pub(crate) const LOOPBACK: &str = "udp://127.0.0.1:0";

pub(crate) fn kernel() -> Config {
    Config::new().udp_path(UdpPath::Kernel)
}

pub(crate) fn destinations(rx: &RecvQueue) -> Vec<SocketAddr> {
    rx.udp().unwrap().destinations().to_vec()
}

pub(crate) async fn sender(config: Config, to: SocketAddr) -> SendQueue {
    config.sender(format!("udp://{to}")).await.unwrap()
}

/// A receiver and a sender to it, both with these settings.
pub(crate) async fn pair(config: Config) -> (SendQueue, RecvQueue) {
    let rx = config.bind(LOOPBACK).await.unwrap();
    (sender(config, destinations(&rx)[0]).await, rx)
}

/// Sends patterned packets of `len` bytes in one batch, and returns once they have left.
pub(crate) async fn send(tx: &SendQueue, numbers: Range<u64>, len: usize) {
    tx.send_batch(numbers.map(|n| patterned(n, len))).await.unwrap();
    tx.flush().await.unwrap();
}
