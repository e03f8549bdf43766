//! A removed device, a lost runtime, and senders that are not ours.

#![allow(unsafe_code)]

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use verbstream::{Config, ErrorKind, RecvQueue, TryRecvError};
use verbstream_tests::*;
use verbstream_verbs::raw::{DatagramPair, DatagramRequest, SendRequest};
use verbstream_verbs::{
    AddressHandle, Capacity, CmChannel, CmEvent, CmId, CompletionQueue, ProtectionDomain,
    WorkCompletion,
};

use crate::support::*;

lab_tests!(
    a_removed_device_fails_every_waiter_and_is_let_go,
    a_sender_keeps_to_the_smaller_mtu,
    a_plain_datagram_is_taken_and_one_for_another_port_is_counted,
);

/// Adds the devices `rxe_NAME0` and `rxe_NAME1` on a veth pair, and gives their addresses.
fn add_devices(name: &str, subnet: u8, mtus: [u32; 2]) -> [Ipv4Addr; 2] {
    lab::configure(&format!("ip link add {name}0 type veth peer name {name}1"));
    let addresses = [1, 2].map(|host| Ipv4Addr::new(203, 0, 113, subnet * 4 + host));
    for (n, (address, mtu)) in addresses.iter().zip(mtus).enumerate() {
        lab::configure(&format!(
            "ip addr add {address}/30 dev {name}{n}; ip link set {name}{n} mtu {mtu} up"
        ));
    }
    for n in 0..2 {
        lab::configure(&format!("rdma link add rxe_{name}{n} type rxe netdev {name}{n}"));
    }
    addresses
}

/// Tells apart the two runs of a test, whose devices stay behind.
fn run_number() -> u8 {
    (tokio::runtime::Handle::current().metrics().num_workers() > 1).into()
}

async fn a_removed_device_fails_every_waiter_and_is_let_go() {
    let name = format!("udgone{}", run_number());
    let [near, far] = add_devices(&name, run_number(), [1500; 2]);
    let mut rx = RecvQueue::bind(ud(far, 0)).await.unwrap();
    let mut wildcard = RecvQueue::bind("rdma-ud://0.0.0.0:0").await.unwrap();
    let _finds_the_device = sender(near, ud(far, port(&wildcard))).await;
    let on_far = Config::new().local_addr(far.into());
    let mut member = on_far.bind("rdma-ud://239.1.2.5:7005").await.unwrap();
    let tx = on_far.sender("rdma-ud://239.1.2.6:7005").await.unwrap();

    deliver(&sender(near, rx.local_addr().unwrap()).await, &mut rx, 0..3).await;
    let kept = rx.recv().await.unwrap().unwrap();
    let _open = tx.reserve(8).await.unwrap();
    let sending = Parked::new(tx.send_batch((0..1000).map(|n| patterned(n, KIB)))).await;
    let flushing = Parked::new(tx.flush()).await;
    let watcher = rx.watcher();
    let watching = Parked::new(watcher.wait_for(3)).await;
    let receiving = [Parked::new(member.recv()).await, Parked::new(wildcard.recv()).await];

    // The kernel finishes only once this process holds nothing of the device.
    let script = format!("rdma link delete rxe_{name}1");
    tokio::task::spawn_blocking(move || lab::configure(&script)).await.unwrap();
    let mut errors = vec![sending.woken().await.unwrap_err(), flushing.woken().await.unwrap_err()];
    for call in receiving {
        errors.push(call.woken().await.unwrap_err());
    }
    assert_eq!(watching.woken().await.unwrap(), 2);
    expect_numbers(&mut rx, 1..3).await;
    errors.extend([rx.recv().await.unwrap_err(), watcher.waiting().unwrap_err()]);
    for error in errors {
        assert_error(&error, ErrorKind::Device, &["removed"]);
        assert!(error.is_fatal());
    }
    assert_eq!(number(&kept), 0);
}

async fn a_sender_keeps_to_the_smaller_mtu() {
    let [large, small] =
        add_devices(&format!("udmtu{}", run_number()), 2 + run_number(), [4200, 1500]);
    for (from, to) in [(large, small), (small, large)] {
        let mut rx = RecvQueue::bind(ud(to, 0)).await.unwrap();
        let tx = sender(from, rx.local_addr().unwrap()).await;
        assert_eq!(tx.max_message_size(), KIB);
        tx.send(&patterned(0, KIB)).await.unwrap();
        expect_numbers(&mut rx, 0..1).await;
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_lost_runtime_fails_both_ends() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (tx, mut rx) = runtime.block_on(pair(Config::new()));
    drop(runtime);
    run(Flavor::CurrentThread, async move {
        // A call that waits would find the reactor gone by itself.
        let Err(TryRecvError::Failed(tried)) = rx.try_recv() else { panic!("not failed") };
        for error in [tried, tx.send(b"late").await.unwrap_err(), rx.recv().await.unwrap_err()] {
            assert_error(&error, ErrorKind::Closed, &["runtime"]);
        }
    });
}

/// Sends a numbered datagram with each of `immediates`, as a program that uses verbs directly would.
fn send_plainly(to: SocketAddr, immediates: &[Option<u32>]) {
    let channel = CmChannel::new().unwrap();
    let id = CmId::for_datagrams(&channel).unwrap();
    let event = || loop {
        match channel.next_event().unwrap() {
            Some((_, event)) => break event,
            None => std::thread::yield_now(),
        }
    };
    id.resolve_addr(Some((lab::client_ip(), 0).into()), to, Duration::from_secs(2)).unwrap();
    assert!(matches!(event(), CmEvent::AddressResolved));
    id.resolve_route(Duration::from_secs(2)).unwrap();
    assert!(matches!(event(), CmEvent::RouteResolved));
    id.look_up().unwrap();
    let CmEvent::Found { destination, .. } = event() else { panic!("the lookup failed") };

    let domain = ProtectionDomain::new(&id.device().unwrap()).unwrap();
    let handle = AddressHandle::new(&domain, &destination).unwrap();
    let cq = CompletionQueue::new(domain.device(), 2).unwrap();
    let capacity = Capacity::new(1, 1).inline_size(8);
    let mut qp = DatagramPair::new(&id, &domain, &cq, &cq, capacity).unwrap();
    for (n, immediate) in (0..).zip(immediates) {
        let (message, mut done) = (numbered(n), [WorkCompletion::default()]);
        let plain = DatagramRequest::new(SendRequest::inline(n, &message), &handle);
        // SAFETY: the bytes are inline, and the handle outlives the completion.
        unsafe { qp.sends.post([immediate.map_or(plain, |value| plain.immediate(value))]) }
            .unwrap();
        while cq.poll(&mut done).unwrap() == 0 {
            std::thread::yield_now();
        }
        qp.sends.complete(&done[0]);
    }
}

async fn a_plain_datagram_is_taken_and_one_for_another_port_is_counted() {
    let mut rx = RecvQueue::bind(ud(lab::server_ip(), 0)).await.unwrap();
    let to = SocketAddr::from((lab::server_ip(), port(&rx)));
    let immediates = [Some(u32::from(to.port() ^ 1)), None];
    tokio::task::spawn_blocking(move || send_plainly(to, &immediates)).await.unwrap();
    let message = rx.recv().await.unwrap().unwrap();
    assert_eq!((number(&message), message.source()), (1, Some((lab::client_ip(), 0).into())));
    assert_eq!((rx.stats().drops.malformed, rx.stats().drops.total()), (1, 1));
}
