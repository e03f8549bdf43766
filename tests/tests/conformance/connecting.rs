//! Listening and connecting.

use futures::future::join_all;
use verbstream::{Addr, Config, ErrorKind, Listener};
use verbstream_tests::*;

conformance!(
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
    assert_eq!(parsed.port().is_some_and(|port| port > 0), transport == Transport::Rdma);
    let accept = Parked::new(listener.accept()).await;
    let _client = transport.client(Config::new()).connect(text.as_str()).await.unwrap();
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
        Transport::Rdma => format!("rdma://{}:7", lab::SERVER),
    };
    let error = transport.client(Config::new()).connect(nobody.as_str()).await.unwrap_err();
    assert_error(&error, ErrorKind::ConnectionRefused, &["listen"]);
}
