//! Completion events and device events.

use std::process::Command;
use std::sync::Arc;
use std::thread;

use verbstream_verbs::raw::{self, ReceiveRequest, SendRequest};
use verbstream_verbs::*;

use crate::support::*;

#[test]
#[ignore = "needs an RDMA device"]
fn one_arming_yields_one_event() {
    let (mut client, mut server) = connect(QueuePair::new);
    server.qp.post_receives(&mut server.buffers(3, 64)).unwrap();
    assert_eq!(server.channel.take_events().unwrap(), 0);
    server.cq.arm().unwrap();
    client.qp.post_sends(&mut client.buffers(3, 64), Signal::Last).unwrap();
    client.next_completion();
    wait_readable(&server.channel);
    assert_eq!(server.channel.take_events().unwrap(), 1);

    // An event that nobody takes must not hold up the drop.
    server.qp.post_receives(&mut server.buffers(1, 64)).unwrap();
    server.cq.arm().unwrap();
    server.qp.control().fail().unwrap();
    wait_readable(&server.channel);
}

#[test]
#[ignore = "needs a RoCE device"]
fn an_overrun_is_reported_to_its_own_connection_only() {
    let (mut client, mut server) = connect(raw::QueuePair::new);
    let (_other_client, other_server) = connect(raw::QueuePair::new);
    // The first subscriber leaves early, and the reader must go on for the rest.
    let first = other_server.cq.events().unwrap();
    let mut bystander = other_server.qp.control.events().unwrap();
    let mut subscribers = [server.cq.events().unwrap(), server.qp.control.events().unwrap()];
    drop(first);

    // The server keeps posting and never polls. Soft-RoCE's queue holds under twice its depth.
    let sink = server.region(1);
    for id in 0..u64::from(4 * DEPTH) {
        // SAFETY: the requests cover no bytes.
        unsafe {
            server.qp.receives.post([ReceiveRequest::new(id, &sink, 0, 0)]).unwrap();
            client.qp.sends.post([SendRequest::inline(id, &[]).signalled(true)]).unwrap();
        }
        let completion = client.next_completion();
        client.qp.sends.complete(&completion);
    }
    for events in &mut subscribers {
        assert_eq!(next_device_event(events), DeviceEvent::CompletionQueueError);
    }
    assert_eq!(bystander.try_next(), None);
}

fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// A third device, so that the other tests keep theirs.
struct SpareDevice;

impl SpareDevice {
    const ADDRESS: &str = "198.51.100.1:0";

    fn add() -> Self {
        // This changes the machine's interfaces, so insist that the machine is the lab.
        assert!(rdma("link show rxe0/1").contains("netdev lab0"));
        shell(
            "ip link add spare0 type veth peer name spare1
             ip addr add 198.51.100.1/24 dev spare0
             ip link set spare0 up; ip link set spare1 up
             rdma link add rxe2 type rxe netdev spare0",
        );
        Self
    }
}

impl Drop for SpareDevice {
    fn drop(&mut self) {
        if !thread::panicking() {
            shell("ip link delete spare0");
        }
    }
}

#[test]
#[ignore = "needs a RoCE device"]
fn a_device_can_be_removed_once_its_handles_are_dropped() {
    let _spare = SpareDevice::add();
    let (client, mut server) =
        connect_between(SpareDevice::ADDRESS, SpareDevice::ADDRESS, QueuePair::new);
    assert_eq!(server.domain.device().name(), "rxe2");
    server.qp.post_receives(&mut server.buffers(2, 64)).unwrap();
    let region = server.region(64);
    let memory = Arc::clone(region.memory());

    let mut events = server.qp.control().events().unwrap();
    shell("ip link set spare0 down");
    while next_device_event(&mut events) != DeviceEvent::PortDown(1) {}

    let removal = thread::spawn(|| rdma("link delete rxe2"));
    while !matches!(server.cm.next_event(), CmEvent::DeviceRemoved) {}
    // The client never reads its event.
    drop((server, region, events, client));
    removal.join().unwrap();
    assert_eq!(Arc::strong_count(&memory), 1);
    assert!(!Device::names().unwrap().contains(&"rxe2".to_owned()));
}
