//! The handles of verbstream-verbs, used directly.

use verbstream_verbs::raw::PacketPair;
use verbstream_verbs::{CompletionQueue, ErrorKind, EthernetPort, FlowRule, ProtectionDomain};

use crate::card::{Arrival, Card};
use crate::frames::CARD_MAC;
use crate::rig::{INTERFACE, WIRE};
use crate::support::{LOCAL, ip, numbered};
use crate::wire::index_of;

on_test_device![
    an_interface_leads_to_its_port_with_or_without_roce,
    a_vlan_has_the_longest_frame_of_its_port,
    a_flow_keeps_alive_all_that_it_needs,
    a_queue_pair_that_cannot_work_is_refused_before_the_device_sees_it,
];

fn port() -> EthernetPort {
    EthernetPort::of_interface(index_of(INTERFACE)).unwrap()
}

async fn an_interface_leads_to_its_port_with_or_without_roce(card: Card) {
    for roce in [1, 0] {
        card.set(c"roce", roce);
        let port = port();
        assert_eq!((port.device.name(), port.number, port.mac), ("test_1", 2, CARD_MAC));
        assert_eq!((port.interface.as_str(), port.max_frame_len), (INTERFACE, 1522));
        let error = EthernetPort::of_interface(index_of(WIRE)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NoDevice);
        assert!(error.to_string().starts_with("wire0 belongs to no RDMA device; "), "{error}");
    }
    card.refuse(c"ibv_open_device", 0, libc::EACCES);
    assert_eq!(port().device.name(), "test_1", "another card's trouble is not ours");
}

async fn a_vlan_has_the_longest_frame_of_its_port(_: Card) {
    ip("link add name vlan0 type veth peer name vlan1");
    ip("link set dev card0 mtu 9000");
    let port = EthernetPort::of_interface(index_of("vlan0")).unwrap();
    assert_eq!((port.interface.as_str(), port.number, port.max_frame_len), ("vlan0", 2, 9022));
}

async fn a_flow_keeps_alive_all_that_it_needs(card: Card) {
    let port = port();
    let domain = ProtectionDomain::new(&port.device).unwrap();
    let cq = CompletionQueue::new(&port.device, 4).unwrap();
    let qp = PacketPair::new(&port, &domain, &cq, 4).unwrap();
    let flow = qp.steer(FlowRule::udp(LOCAL.parse().unwrap())).unwrap();
    drop((port, domain, cq, qp));
    assert_eq!(card.inject(&numbered(0)), Arrival::Lost);
    drop(flow);
    assert_eq!(card.inject(&numbered(0)), Arrival::Unmatched);
    assert_eq!(card.count(c"context"), 0);
}

async fn a_queue_pair_that_cannot_work_is_refused_before_the_device_sees_it(_: Card) {
    let (port, other) = (port(), port());
    let domain = ProtectionDomain::new(&port.device).unwrap();
    let cq = CompletionQueue::new(&port.device, 4).unwrap();
    let kind = |port, depth| PacketPair::new(port, &domain, &cq, depth).unwrap_err().kind();
    assert_eq!(kind(&other, 4), ErrorKind::InvalidInput);
    assert_eq!(kind(&port, 0), ErrorKind::InvalidInput);
    assert_eq!(kind(&port, 32769), ErrorKind::InvalidInput);
    assert_eq!(kind(&port, 5), ErrorKind::Exhausted);
}
