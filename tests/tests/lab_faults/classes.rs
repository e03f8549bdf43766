//! The class of service, the path's MTU, and which thread makes the slow calls.

use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::{AddressFamily, RecvFlags, SocketType, eth, recv, socket};
use verbstream::{Config, ErrorKind};
use verbstream_tests::*;

use crate::ends::*;
use crate::isolation::{configure, undo_with};
use crate::shim;

faults!(roce;
    packets_carry_the_traffic_class: CurrentThread [connection, queue, plain, datagrams],
    hand_connected_and_kernel_packets_carry_it_too: CurrentThread [plain],
    the_queue_pair_gets_the_service_level_and_the_ack_timeout: CurrentThread [connection, plain],
    no_slow_call_is_made_on_the_runtimes_thread: CurrentThread [connection, queue, plain],
    a_peer_with_a_larger_mtu_is_refused_and_told_why: CurrentThread [connection, queue, plain],
);

/// DSCP 26, which many fabrics keep lossless.
const CLASS: u8 = 104;
const ECN: u8 = 3;

/// Sees every IP packet of the guest.
struct Sniffer(OwnedFd);

impl Sniffer {
    fn new() -> Self {
        Self(socket(AddressFamily::PACKET, SocketType::DGRAM, Some(eth::ALL)).unwrap())
    }

    /// Fails unless at least one packet since the last call has `marker` in it, and all such have the class.
    #[track_caller]
    fn assert_marked(&self, marker: &[u8]) {
        let (mut buffer, mut classes) = ([0; 2048], Vec::new());
        while let Ok((len, _)) = recv(&self.0, &mut buffer[..], RecvFlags::DONTWAIT) {
            let class =
                if buffer[0] >> 4 == 6 { buffer[0] << 4 | buffer[1] >> 4 } else { buffer[1] };
            classes.extend(
                buffer[..len].windows(marker.len()).any(|it| it == marker).then_some(class & !ECN),
            );
        }
        assert!(!classes.is_empty() && classes.iter().all(|&class| class == CLASS), "{classes:?}");
    }
}

async fn assert_marked(from: &verbstream::SendQueue, to: &mut verbstream::RecvQueue) {
    let (sniffer, message) = (Sniffer::new(), *b"a message with a class");
    from.send(&message).await.unwrap();
    assert_eq!(to.recv().await.unwrap().unwrap(), message);
    sniffer.assert_marked(&message);
}

async fn packets_carry_the_traffic_class(kind: Kind) {
    let Flow { mut near, mut far, .. } = kind.open(&narrow().traffic_class(CLASS)).await;
    assert_marked(&near.tx, &mut far.rx).await;
    assert_marked(&far.tx, &mut near.rx).await;
}

async fn hand_connected_and_kernel_packets_carry_it_too(_: Kind) {
    let config = Config::new().traffic_class(CLASS);
    let endpoint =
        async |ip: Ipv4Addr| config.clone().local_addr(ip.into()).endpoint().await.unwrap();
    let (near, far) = (endpoint(lab::client_ip()).await, endpoint(lab::server_ip()).await);
    let (ours, theirs) = (near.details(), far.details());
    let (mut near, mut far) =
        (near.connect(theirs).await.unwrap(), far.connect(ours).await.unwrap());
    assert_marked(near.split().1, far.split().0).await;

    for host in ["127.0.0.1", "[::1]"] {
        let listener = config.listen(format!("tcp://{host}:0")).await.unwrap();
        let mut near = config.connect(listener.local_addr()).await.unwrap();
        let mut far = listener.accept().await.unwrap();
        assert_marked(near.split().1, far.split().0).await;
        assert_marked(far.split().1, near.split().0).await;

        let mut rx = config.bind(format!("udp://{host}:0")).await.unwrap();
        assert_marked(&config.sender(rx.local_addr().unwrap()).await.unwrap(), &mut rx).await;
    }
}

async fn the_queue_pair_gets_the_service_level_and_the_ack_timeout(kind: Kind) {
    // 4.096 µs times 2^14 is 67 ms.
    let config =
        narrow().service_level(5).traffic_class(CLASS).ack_timeout(Duration::from_millis(60));
    let Flow { near, mut far, .. } = kind.open(&config).await;
    assert_eq!(shim::last_path(), (5, 14));
    assert_marked(&near.tx, &mut far.rx).await;
}

async fn no_slow_call_is_made_on_the_runtimes_thread(kind: Kind) {
    // A wildcard listener opens a device only when it reads a request.
    kind.serve(&narrow(), Ipv4Addr::UNSPECIFIED, 0).await.assert_serves().await;
    assert_eq!(shim::blocked_here(), 0);
}

async fn a_peer_with_a_larger_mtu_is_refused_and_told_why(kind: Kind) {
    undo_with("ip link set lab1 mtu 4200");
    configure("ip link set lab1 mtu 1500").await;
    let server = kind.serve(&narrow(), lab::server_ip(), 0).await;
    let error = kind.dial(&narrow(), server.port).await.unwrap_err();
    if kind.is_ours() {
        assert_error(&error, ErrorKind::Incompatible, &["MTU", "ip link set"]);
    }
}
