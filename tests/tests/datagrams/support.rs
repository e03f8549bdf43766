//! Senders on rxe0, and receivers on rxe1.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use verbstream::{Config, RecvQueue, SendQueue, ToAddr};
use verbstream_tests::*;

/// That of the lab's devices.
pub(crate) const MTU: usize = 4096;

pub(crate) fn ud(ip: impl Into<IpAddr>, port: u16) -> String {
    format!("rdma-ud://{}", SocketAddr::new(ip.into(), port))
}

pub(crate) fn port(rx: &RecvQueue) -> u16 {
    rx.local_addr().unwrap().port().unwrap()
}

pub(crate) async fn sender(from: impl Into<IpAddr>, to: impl ToAddr) -> SendQueue {
    Config::new().local_addr(from.into()).sender(to).await.unwrap()
}

/// A receiver with these settings, and a sender to it.
pub(crate) async fn pair(config: Config) -> (SendQueue, RecvQueue) {
    let rx = config.bind(ud(lab::server_ip(), 0)).await.unwrap();
    (sender(lab::client_ip(), rx.local_addr().unwrap()).await, rx)
}

/// Sends numbered messages to a queue in which none is waiting, and returns once they all are.
pub(crate) async fn deliver(tx: &SendQueue, rx: &mut RecvQueue, range: Range<u64>) {
    let count = (range.end - range.start) as usize;
    queue(tx, range).await;
    assert_eq!(rx.wait_for(count).await.unwrap(), count);
}
