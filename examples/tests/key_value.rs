//! The key-value server under load, as a process of its own.

mod support;

use verbstream::{Connection, ErrorKind, RecvQueue, SendQueue, TrySendError};

use crate::support::{Server, on_each_transport};

on_each_transport!(
    a_client_that_pipelines_gets_every_answer,
    a_client_that_never_reads_holds_up_nobody_in_bounded_memory,
    an_interrupt_lets_clients_finish,
    the_last_answers_outlive_the_server,
    an_interrupt_aborts_those_that_do_not_finish,
);

type Client = (RecvQueue, SendQueue);

impl Server {
    async fn key_value(addr: &str) -> Self {
        Self::start("key_value", &["--serve", addr]).await
    }

    async fn client(&self) -> Client {
        Connection::connect(&self.addr).await.unwrap().into_split()
    }

    fn peak_kibibytes(&self) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.id().unwrap()));
        let status = status.unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }
}

async fn ask((rx, tx): &mut Client, request: &str) -> String {
    tx.send(request.as_bytes()).await.unwrap();
    String::from_utf8(rx.recv().await.unwrap().unwrap().to_vec()).unwrap()
}

/// Checks each answer up to the end mark, and counts them.
async fn count_answers(rx: &mut RecvQueue, expected: &[&str]) -> usize {
    let mut count = 0;
    while let Some(batch) = rx.next_batch(1024).await.unwrap() {
        for answer in &batch {
            assert!(*answer == *expected[count % expected.len()].as_bytes(), "answer {count}");
            count += 1;
        }
    }
    count
}

/// Sends until the server takes no more, although it has answered `other` since. Gives how many.
async fn flood(tx: &SendQueue, request: &str, other: &mut Client) -> usize {
    let mut sent = 0;
    loop {
        let before = sent;
        loop {
            match tx.try_send(request.as_bytes()) {
                Ok(()) => sent += 1,
                Err(TrySendError::Full) => break,
                Err(error) => panic!("the client was cut off: {error}"),
            }
            assert!(sent < 200_000, "the server takes requests without bound");
        }
        if sent == before {
            return sent;
        }
        assert_eq!(ask(other, "get nothing").await, "(none)");
    }
}

async fn a_client_that_pipelines_gets_every_answer(addr: &str) {
    // The lab is emulated. Either count is many windows.
    let count = if addr.starts_with("shm") { 1_000_000 } else { 50_000 };
    let server = Server::key_value(addr).await;
    let (mut other, (mut rx, tx)) = (server.client().await, server.client().await);
    assert_eq!(ask(&mut other, "set k b").await, "ok");
    // It starts to read only when it can send no more.
    let early = flood(&tx, "get k", &mut other).await;
    let send = async {
        let requests = ["set k a", "get k", "set k b", "get k"];
        tx.send_batch(requests.into_iter().cycle().take(count)).await.unwrap();
        tx.shutdown().await.unwrap();
    };
    let receive = async {
        for _ in 0..early {
            assert_eq!(rx.recv().await.unwrap().unwrap(), "b");
        }
        count_answers(&mut rx, &["ok", "a", "ok", "b"]).await
    };
    assert_eq!(tokio::join!(send, receive).1, count);
}

async fn a_client_that_never_reads_holds_up_nobody_in_bounded_memory(addr: &str) {
    let server = Server::key_value(addr).await;
    let (mut other, (_unread, tx)) = (server.client().await, server.client().await);
    let value = "v".repeat(32 << 10);
    assert_eq!(ask(&mut other, &format!("set k {value}")).await, "ok");
    let before = server.peak_kibibytes();
    flood(&tx, "get k", &mut other).await;
    for _ in 0..100 {
        assert!(ask(&mut other, "get k").await == value);
    }
    // A batch of these answers is 8 MiB. All that were asked for are hundreds.
    let growth = server.peak_kibibytes() - before;
    assert!(growth < 24 << 10, "the server grew by {growth} KiB");
}

async fn an_interrupt_lets_clients_finish(addr: &str) {
    let mut server = Server::key_value(addr).await;
    let (mut rx, tx) = server.client().await;
    let value = "v".repeat(1 << 10);
    tx.send(format!("set k {value}").as_bytes()).await.unwrap();
    assert_eq!(rx.recv().await.unwrap().unwrap(), "ok");
    // More answers than a window holds.
    tx.send_batch(["get k"; 1500]).await.unwrap();
    server.interrupt().await;
    while Connection::connect(&server.addr).await.is_ok() {}

    tx.send(b"get k").await.unwrap();
    let (ended, answers) =
        tokio::join!(tx.shutdown(), async { count_answers(&mut rx, &[&value]).await });
    assert_eq!((ended.unwrap(), answers), ((), 1501));
    assert!(server.process.wait().await.unwrap().success());
}

async fn the_last_answers_outlive_the_server(addr: &str) {
    let mut server = Server::key_value(addr).await;
    let (mut rx, tx) = server.client().await;
    server.interrupt().await;
    tx.send_batch(["get k"; 100]).await.unwrap();
    tx.shutdown().await.unwrap();
    assert!(server.process.wait().await.unwrap().success());
    assert_eq!(count_answers(&mut rx, &["(none)"]).await, 100);
}

async fn an_interrupt_aborts_those_that_do_not_finish(addr: &str) {
    let mut server = Server::key_value(addr).await;
    let (mut idle, (mut unread, tx)) = (server.client().await, server.client().await);
    flood(&tx, "help", &mut idle).await;
    server.interrupt().await;
    assert!(server.process.wait().await.unwrap().success());
    assert_eq!(idle.0.recv().await.unwrap_err().kind(), ErrorKind::PeerLost);
    let error = loop {
        match unread.next_batch(1024).await {
            Ok(batch) => assert!(batch.is_some(), "the answers look whole"),
            Err(error) => break error,
        }
    };
    assert_eq!(error.kind(), ErrorKind::PeerLost);
}
