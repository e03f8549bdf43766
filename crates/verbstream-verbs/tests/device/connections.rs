//! Making, refusing and ending connections.

use std::time::Duration;

use verbstream_verbs::*;

use crate::support::*;

#[test]
#[ignore = "needs an RDMA device"]
fn the_two_ends_know_their_addresses_and_devices() {
    for (from, to) in [(CLIENT, SERVER), ("[fd00::2]:0", "[fd00::1]:0")] {
        let (client, server) = connect_between(from, to, QueuePair::new);
        let (client, server) = (&client.cm.id, &server.cm.id);
        assert_eq!(client.peer_addr().unwrap(), server.local_addr().unwrap());
        assert_eq!(server.peer_addr().unwrap(), client.local_addr().unwrap());
        assert_eq!(client.device().unwrap().name(), device_name(1));
        assert_eq!(server.device().unwrap().name(), device_name(0));
        let transport = if is_iwarp() { Transport::Iwarp } else { Transport::InfiniBand };
        assert_eq!(server.device().unwrap().transport(), transport);
        let port = client.port().unwrap();
        assert_eq!((port.number, port.is_active, port.mtu), (1, true, 4096));
        assert!(port.max_message_size >= 8 << 20);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn private_data_of_the_largest_size_goes_both_ways() {
    let listener = Endpoint::listening("0.0.0.0:0");
    let address = ([192, 0, 2, 1], listener.id.local_addr().unwrap().port()).into();
    let client = End::new(Endpoint::routed(CLIENT, address), QueuePair::new);
    client.cm.id.set_ack_timeout(Duration::from_millis(250)).unwrap();
    client.cm.id.connect(&ConnectParams::new().private_data(&[1; 56])).unwrap();

    let (request, private_data) = listener.next_request();
    assert_eq!(private_data, [1; 56]);
    let server = End::new(request, QueuePair::new);
    server.cm.id.accept(&ConnectParams::new().private_data(&[2; 196])).unwrap();
    let event = client.cm.next_event();
    assert!(matches!(event, CmEvent::Established { private_data } if private_data == [2; 196]));

    wait_readable(&server.cm.channel);
    let mut events = Vec::new();
    assert_eq!(server.cm.channel.take_events(&mut events).unwrap(), 1);
    assert!(listener.channel.next_event().unwrap().is_none());
    server.cm.id.notify_established().unwrap();
}

fn refusal(client: &End<QueuePair>) -> (String, Vec<u8>) {
    let CmEvent::Rejected { error, private_data } = client.cm.next_event() else {
        panic!("expected a rejection");
    };
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
    (error.to_string(), private_data)
}

#[test]
#[ignore = "needs a RoCE device"]
fn each_kind_of_refusal_reaches_the_client() {
    let listener = Endpoint::listening(SERVER);
    let address = listener.id.local_addr().unwrap();
    let knock = || {
        let client = End::new(Endpoint::routed(CLIENT, address), QueuePair::new);
        client.cm.id.connect(&ConnectParams::new()).unwrap();
        client
    };

    let client = knock();
    listener.next_request().0.id.reject(&[3; 148]).unwrap();
    let (text, private_data) = refusal(&client);
    assert!(text.contains("declined"), "{text}");
    assert_eq!(private_data, [3; 148]);

    let client = knock();
    drop(listener.next_event());
    refusal(&client);

    drop(listener);
    let (text, _) = refusal(&knock());
    assert!(text.contains("nothing listens"), "{text}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_bad_address_says_what_is_wrong_with_it() {
    let listener = Endpoint::listening(SERVER);
    let bind = |address| Endpoint::new().id.bind(address).unwrap_err();
    assert_eq!(bind(listener.id.local_addr().unwrap()).kind(), ErrorKind::AddressInUse);
    let error = bind("192.0.2.99:7471".parse().unwrap());
    assert!(matches!(error.kind(), ErrorKind::AddressNotAvailable | ErrorKind::NoDevice));
    assert!(error.to_string().contains("192.0.2.99:7471"), "{error}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn calls_out_of_order_are_errors() {
    let Endpoint { id, .. } = Endpoint::new();
    assert_eq!((id.local_addr(), id.peer_addr()), (None, None));
    let params = ConnectParams::new();
    for result in [
        id.device().map(drop),
        id.port().map(drop),
        id.resolve_route(DEADLINE),
        id.connect(&params),
        id.accept(&params),
        id.reject(&[]),
        id.disconnect(),
    ] {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn dropping_a_queue_pair_disconnects_although_its_id_lives() {
    let (client, mut server) = connect(QueuePair::new);
    server.qp.post_receives(&mut server.buffers(1, 64)).unwrap();
    drop(client.qp);
    assert!(matches!(server.cm.next_event(), CmEvent::Disconnected));
    server.cm.id.disconnect().unwrap();
    assert!(server.next_completion().status().is_flushed());
}
