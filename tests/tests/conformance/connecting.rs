//! Listening and connecting.

use futures::future::join_all;
use verbstream::{Addr, ErrorKind, Listener};
use verbstream_tests::*;

conformance!(
    each_end_knows_itself_and_its_peer,
    incoming_gives_a_byte_stream_for_each_peer,
    local_addr_can_be_printed_parsed_and_connected_to,
    a_listener_keeps_its_clients_apart,
    a_cancelled_accept_loses_no_connection,
    an_accept_that_is_left_unpolled_holds_up_no_other,
    messages_sent_before_accept_are_kept,
    an_address_in_use_is_refused,
    connecting_where_nobody_listens_is_refused,
);

async fn connect(transport: Transport, listener: &Listener) -> End {
    transport.client(narrow()).connect(listener.local_addr()).await.unwrap().into()
}

async fn local_addr_can_be_printed_parsed_and_connected_to(transport: Transport) {
    let listener = transport.listen().await;
    let text = listener.local_addr().to_string();
    let parsed: Addr = text.parse().unwrap();
    assert_eq!(parsed, listener.local_addr());
    assert_eq!(parsed.port().is_some_and(|port| port > 0), transport != Transport::Shm);
    let accept = Parked::new(listener.accept()).await;
    let _client = transport.client(usual()).connect(text.as_str()).await.unwrap();
    accept.woken().await.unwrap();
}

async fn a_listener_keeps_its_clients_apart(transport: Transport) {
    let listener = transport.listen().await;
    let mut clients = join_all((0..4).map(|_| connect(transport, &listener))).await;
    for (n, client) in (0..).zip(&clients) {
        client.tx.send(&numbered(n)).await.unwrap();
    }
    for _ in 0..4 {
        let (mut rx, tx) = listener.accept().await.unwrap().into_split();
        tx.send(&rx.recv().await.unwrap().unwrap()).await.unwrap();
        tx.finish();
    }
    for (n, client) in (0..).zip(&mut clients) {
        expect_numbers(&mut client.rx, n..n + 1).await;
        expect_end(&mut client.rx).await;
    }
}

async fn a_cancelled_accept_loses_no_connection(transport: Transport) {
    let listener = transport.listen().await;
    let accept = Parked::new(listener.accept()).await;
    let _client = connect(transport, &listener).await;
    drop(accept);
    listener.accept().await.unwrap();
}

async fn an_accept_that_is_left_unpolled_holds_up_no_other(transport: Transport) {
    let listener = transport.listen().await;
    let first = Parked::new(listener.accept()).await;
    let second = Parked::new(listener.accept()).await;
    let _client = connect(transport, &listener).await;
    second.woken().await.unwrap();
    let _client = connect(transport, &listener).await;
    first.woken().await.unwrap();
}

async fn messages_sent_before_accept_are_kept(transport: Transport) {
    let listener = transport.listen().await;
    let client = connect(transport, &listener).await;
    client.tx.send_batch((0..10).map(numbered)).await.unwrap();
    client.tx.shutdown().await.unwrap();
    drop(client);
    let mut server = End::from(listener.accept().await.unwrap());
    expect_numbers(&mut server.rx, 0..10).await;
    expect_end(&mut server.rx).await;
}

async fn an_address_in_use_is_refused(transport: Transport) {
    let listener = transport.listen().await;
    let error = Listener::bind(listener.local_addr()).await.unwrap_err();
    assert_error(&error, ErrorKind::AddrInUse, &["another"]);
}

async fn connecting_where_nobody_listens_is_refused(transport: Transport) {
    let nobody = match transport {
        Transport::Shm => transport.free_address(),
        // Below the range that port 0 picks from.
        Transport::Rdma => format!("rdma://{}:7", lab::server_ip()),
        Transport::Tcp | Transport::Tls => "tcp://127.0.0.1:1".to_owned(),
    };
    let error = transport.client(usual()).connect(nobody.as_str()).await.unwrap_err();
    assert_error(&error, ErrorKind::ConnectionRefused, &["listen"]);
}

async fn each_end_knows_itself_and_its_peer(transport: Transport) {
    let listener = transport.listen().await;
    let addr = listener.local_addr();
    let mut client = transport.client(usual()).connect(&addr).await.unwrap();
    let mut server = listener.accept().await.unwrap();
    assert_eq!(server.local_addr(), Some(&addr));
    let info = server.peer_info();
    assert_eq!((info.addr(), info.transport()), (client.local_addr(), client.transport()));
    assert!(addr.to_string().starts_with(&format!("{}://", info.transport())));
    let pid = info.cred().map(|cred| cred.pid());
    assert_eq!(pid, (transport == Transport::Shm).then(|| Some(std::process::id())));
    queue(client.split().1, 0..2).await;
    expect_numbers(server.split().0, 0..2).await;
}

async fn incoming_gives_a_byte_stream_for_each_peer(transport: Transport) {
    use futures::StreamExt;
    use tokio::io::AsyncReadExt;

    let listener = transport.listen().await;
    let (addr, mut incoming) = (listener.local_addr(), listener.into_incoming());
    for n in 0..2 {
        let next = Parked::new(incoming.next()).await;
        let mut client = transport.client(usual()).connect(&addr).await.unwrap();
        queue(client.split().1, n..n + 1).await;
        let mut stream = next.woken().await.unwrap().unwrap();
        assert_eq!(stream.peer_info().transport(), client.transport());
        assert_eq!(stream.read_u64_le().await.unwrap(), n);
    }
}
