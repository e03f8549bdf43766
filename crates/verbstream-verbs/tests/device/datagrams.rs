//! Datagrams and multicast. Every region and address handle outlives the use made of it.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use verbstream_verbs::raw::{self, DatagramPair, DatagramRequest, ReceiveRequest, SendRequest};
use verbstream_verbs::*;

use crate::support::*;

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);

fn endpoint() -> Endpoint {
    let channel = CmChannel::new().unwrap();
    Endpoint { id: CmId::for_datagrams(&channel).unwrap(), channel }
}

fn bound(address: &str) -> End<DatagramPair> {
    let cm = endpoint();
    cm.id.bind(address.parse().unwrap()).unwrap();
    End::new(cm, DatagramPair::new)
}

fn looking_up(from: &str, to: SocketAddr) -> End<DatagramPair> {
    let cm = endpoint();
    cm.id.resolve_addr(Some(from.parse().unwrap()), to, RESOLVE_TIMEOUT).unwrap();
    assert!(matches!(cm.next_event(), CmEvent::AddressResolved));
    cm.id.resolve_route(RESOLVE_TIMEOUT).unwrap();
    assert!(matches!(cm.next_event(), CmEvent::RouteResolved));
    cm.id.look_up().unwrap();
    End::new(cm, DatagramPair::new)
}

/// The sender, its handle for the receiver, and the receiver.
fn pair(from: &str, to: &str) -> (End<DatagramPair>, AddressHandle, End<DatagramPair>) {
    let receiver = bound(to);
    receiver.cm.id.listen(8).unwrap();
    let sender = looking_up(from, receiver.cm.id.local_addr().unwrap());
    receiver.cm.next_request().0.id.answer(&receiver.qp.control, b"answer").unwrap();
    let CmEvent::Found { destination, private_data } = sender.cm.next_event() else {
        panic!("expected an answer");
    };
    assert!(private_data.starts_with(b"answer"));
    let handle = AddressHandle::new(&sender.domain, &destination).unwrap();
    (sender, handle, receiver)
}

fn join(end: &End<DatagramPair>, group: IpAddr, how: Participation) -> (Membership, Destination) {
    let membership = end.qp.join(group, how).unwrap();
    let destination = membership.destination().unwrap_or_else(|| match end.cm.next_event() {
        CmEvent::Joined { destination } => destination,
        other => panic!("{other:?}"),
    });
    (membership, destination)
}

/// Passes one datagram, and gives the addresses in its header.
fn pass(
    sender: &mut End<DatagramPair>,
    to: &AddressHandle,
    receiver: &mut End<DatagramPair>,
) -> [IpAddr; 2] {
    let sink = receiver.region(64);
    let send = DatagramRequest::new(SendRequest::inline(1, b"hello").signalled(true), to);
    // SAFETY: the sink is read only after its completion.
    unsafe {
        receiver.qp.receives.post([ReceiveRequest::new(2, &sink, 0, 64)]).unwrap();
        sender.qp.sends.post([send.immediate(0x0102_0304)]).unwrap();
    }
    let sent = sender.next_completion();
    assert_eq!((sent.status(), sender.qp.sends.complete(&sent)), (Status::SUCCESS, 1));
    let received = receiver.next_completion();
    assert_eq!(received.immediate(), Some(0x0102_0304));
    // SAFETY: the device has finished with the sink.
    let bytes = unsafe { std::slice::from_raw_parts(sink.memory().as_ptr(), received.byte_len()) };
    let (header, payload) = bytes.split_first_chunk().unwrap();
    assert_eq!(payload, b"hello");
    let header = DatagramHeader::parse(&received, header).unwrap();
    [header.source, header.destination]
}

fn ip(address: &str) -> IpAddr {
    address.parse::<SocketAddr>().unwrap().ip()
}

#[test]
#[ignore = "needs a RoCE device"]
fn a_datagram_reaches_the_queue_pair_that_was_looked_up() {
    for (from, to) in [(CLIENT, SERVER), ("[fd00::2]:0", "[fd00::1]:0")] {
        let (mut sender, handle, mut receiver) = pair(from, to);
        assert_eq!(pass(&mut sender, &handle, &mut receiver), [ip(from), ip(to)]);
    }
}

#[test]
#[ignore = "needs a RoCE device"]
fn a_lookup_that_nobody_listens_for_is_refused() {
    let sender = looking_up(CLIENT, "192.0.2.1:1".parse().unwrap());
    let event = sender.cm.next_event();
    let CmEvent::Rejected { error, .. } = event else { panic!("{event:?}") };
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
}

#[test]
#[ignore = "needs a RoCE device"]
fn a_member_gets_its_groups_datagrams_and_leaves_nothing_behind() {
    let count = || rdma("resource show qp").lines().count();
    let before = count();
    for (from, to, group) in
        [(CLIENT, SERVER, "239.1.2.3"), ("[fd00::2]:0", "[fd00::1]:0", "ff15::123")]
    {
        let group = group.parse().unwrap();
        let (mut sender, mut receiver) = (bound(from), bound(to));
        let _receiving = join(&receiver, group, Participation::Full);
        let sending = join(&sender, group, Participation::SendOnly);
        let handle = AddressHandle::new(&sender.domain, &sending.1).unwrap();
        assert_eq!(pass(&mut sender, &handle, &mut receiver), [ip(from), group]);
        // Before their memberships, which is the wrong order on purpose.
        drop((sender, receiver));
    }
    assert_eq!(count(), before);
}

#[test]
#[ignore = "needs a RoCE device"]
fn what_is_no_datagram_is_refused_and_the_queue_stays_usable() {
    let (mut sender, handle, mut receiver) = pair(CLIENT, SERVER);
    let (_, foreign_handle, _) = pair(CLIENT, SERVER);
    let too_long = sender.qp.sends.mtu() + 1;
    let region = sender.region(too_long);
    for (send, to, cause) in [
        (SendRequest::new(0, &region, 0, too_long), &handle, "MTU"),
        (SendRequest::empty_write(0), &handle, "only be a send"),
        (SendRequest::inline(0, &[]), &foreign_handle, "another protection domain"),
    ] {
        // SAFETY: nothing writes the region.
        let refusal =
            unsafe { sender.qp.sends.post([DatagramRequest::new(send, to)]) }.unwrap_err();
        assert!(refusal.posted == 0 && refusal.to_string().contains(cause), "{refusal}");
    }
    let unicast = sender.qp.join(ip(SERVER), Participation::Full).unwrap_err();
    assert!(unicast.to_string().contains("not a multicast group"), "{unicast}");
    pass(&mut sender, &handle, &mut receiver);
}

#[test]
#[ignore = "needs a RoCE device"]
fn an_id_of_the_wrong_kind_is_refused() {
    let (datagrams, connection) = (bound(CLIENT), Endpoint::unconnected());
    let End { cm, domain, cq, .. } = &datagrams;
    let errors = [
        (raw::QueuePair::new(&cm.id, domain, cq, cq, capacity()).unwrap_err(), "`CmId::new`"),
        (
            DatagramPair::new(&connection.id, domain, cq, cq, capacity()).unwrap_err(),
            "for_datagrams",
        ),
        (connection.id.look_up().unwrap_err(), "for_datagrams"),
        (endpoint().id.look_up().unwrap_err(), "no device yet"),
    ];
    for (error, remedy) in errors {
        assert!(error.to_string().contains(remedy), "{error}");
    }
}
