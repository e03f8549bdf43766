//! Which transport `auto://` chooses, and who may take part in the move.

use std::time::{Duration, Instant};

use futures::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use verbstream::Transport::{self, Rdma, Shm, Tcp};
use verbstream::{Config, Connection, ErrorKind, Listener};
use verbstream_proto::{Choice, HELLO_LEN, Hello, OFFER_LEN, Offer};
use verbstream_tests::{
    Flavor, MIB, Netem, assert_error, expect_end, expect_numbers, lab, lab_tests, number, numbered,
    queue, run,
};

use crate::links::{distant_peer, in_namespace};

lab_tests!(one_queue_takes_peers_of_all_three_transports);
lab_tests!(roce: a_fabric_that_drops_roce_leads_to_tcp);

fn only(transports: &[Transport]) -> Config {
    Config::new().transports(transports.iter().copied())
}

fn at(scheme: &str, listener: &Listener) -> String {
    listener.local_addr().to_string().replace("auto", scheme).replace("tcp", scheme)
}

async fn chosen(client: &Config, addr: &str, listener: &Listener) -> Transport {
    let (mut near, mut far) =
        (client.connect(addr).await.unwrap(), listener.accept().await.unwrap());
    for _ in 0..2 {
        queue(near.split().1, 0..3).await;
        near.split().1.shutdown().await.unwrap();
        expect_numbers(far.split().0, 0..3).await;
        expect_end(far.split().0).await;
        std::mem::swap(&mut near, &mut far);
    }
    assert_eq!((near.transport(), far.private_data()), (far.transport(), &[][..]));
    near.transport()
}

#[test]
fn the_best_transport_that_both_ends_allow_is_chosen() {
    run(Flavor::MultiThread, async {
        let all = &[Tcp, Rdma, Shm][..];
        for ((client, from), (server, to), expected) in [
            ((all, "auto"), (all, "auto"), Shm),
            ((&[Shm][..], "auto"), (&[Shm][..], "auto"), Shm),
            ((&[Tcp], "auto"), (all, "auto"), Tcp),
            ((all, "auto"), (&[Tcp], "auto"), Tcp),
            ((all, "tcp"), (all, "auto"), Tcp),
            ((all, "auto"), (all, "tcp"), Tcp),
        ] {
            let listener = only(server).listen(format!("{to}://127.0.0.1:0")).await.unwrap();
            assert_eq!(chosen(&only(client), &at(from, &listener), &listener).await, expected);
        }
    });
}

#[test]
fn without_tcp_a_failed_move_is_unsupported() {
    run(Flavor::CurrentThread, async {
        for (server, scheme, client) in [(Tcp, "auto", Shm), (Tcp, "tcp", Shm), (Shm, "auto", Tcp)]
        {
            let listener = only(&[server]).listen(format!("{scheme}://127.0.0.1:0")).await.unwrap();
            let error = only(&[client]).connect(at("auto", &listener)).await.unwrap_err();
            assert_error(&error, ErrorKind::Unsupported, &["shm: ", "rdma: ", "Transport::Tcp"]);
        }
        let listener = only(&[Shm]).listen("auto://127.0.0.1:0").await.unwrap();
        let error = Connection::connect(at("tcp", &listener)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Incompatible);
        let error = only(&[]).listen("auto://127.0.0.1:0").await.unwrap_err();
        assert_error(&error, ErrorKind::InvalidInput, &["transports"]);
    });
}

#[test]
fn a_peer_in_another_network_namespace_stays_on_tcp() {
    in_namespace("auto::a_peer_in_another_network_namespace_stays_on_tcp", async {
        let (peer, mut connection) = distant_peer("auto", only(&[Shm, Tcp]), "pfifo", 3).await;
        assert_eq!(connection.transport(), Tcp);
        peer.finish().await;
        expect_numbers(connection.split().0, 0..3).await;
        expect_end(connection.split().0).await;
    });
}

#[test]
fn a_connection_without_the_token_takes_nobodys_place() {
    run(Flavor::CurrentThread, async {
        let config = Config::new().handshake_timeout(Duration::from_secs(2));
        let listener = config.listen("auto://127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().port().unwrap();
        let mut victim = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        let hello = Hello { moves: true, ..Hello::new(4, MIB) };
        victim.write_all(&hello.encode()).await.unwrap();
        let mut answer = [0; HELLO_LEN + OFFER_LEN];
        victim.read_exact(&mut answer).await.unwrap();
        let (id, _token) = Offer::decode(answer.last_chunk().unwrap()).shm.unwrap();
        let name = id.map(|byte| format!("{byte:02x}")).concat();

        let mut intruder = Connection::connect(format!("shm://auto-{name}")).await.unwrap();
        assert_eq!(intruder.split().0.recv().await.unwrap_err().kind(), ErrorKind::PeerLost);
        // Nor is a word over TCP enough: the listener waits for the token, and then refuses.
        victim.write_all(&[Choice::Shm as u8]).await.unwrap();
        let mut refusal = Vec::new();
        victim.read_to_end(&mut refusal).await.unwrap();
        assert_eq!(refusal, verbstream_proto::Refusal::Late.encode());
        assert_eq!(chosen(&Config::new(), &at("auto", &listener), &listener).await, Shm);
    });
}

/// Each client connects at once to one queue, and gets an answer over the transport that it allows.
async fn one_queue_takes(config: Config, host: &str, transports: Vec<Transport>) {
    let listener = Config::new().queue_depth(2).listen(format!("auto://{host}:0")).await.unwrap();
    let (addr, mut rx) = (listener.local_addr(), listener.into_recv_queue());
    let clients = (0..).zip(&transports).map(|(n, &transport)| {
        let connecting = config.clone().queue_depth(2).transports([transport]).connect(&addr);
        async move {
            let mut connection = connecting.await.unwrap();
            assert_eq!(connection.transport(), transport);
            queue(connection.split().1, n..n + 1).await;
            expect_numbers(connection.split().0, n..n + 1).await;
        }
    });
    let server = async {
        for _ in &transports {
            let batch = rx.next_batch(1).await.unwrap().unwrap();
            let message = batch.get(0).unwrap();
            message.reply(&numbered(number(&message))).unwrap();
        }
    };
    tokio::join!(join_all(clients), server);
}

#[test]
fn more_peers_than_the_backlog_move_at_once_into_one_queue() {
    let transports = [vec![Shm; 60], vec![Tcp; 100]].concat();
    run(Flavor::MultiThread, one_queue_takes(Config::new(), "127.0.0.1", transports));
}

async fn one_queue_takes_peers_of_all_three_transports() {
    let config = Config::new().local_addr(lab::client_ip().into());
    one_queue_takes(config, &lab::server_ip().to_string(), vec![Shm, Rdma, Tcp, Rdma]).await;
}

async fn a_fabric_that_drops_roce_leads_to_tcp() {
    let listener = Listener::bind(format!("auto://{}:0", lab::server_ip())).await.unwrap();
    let (client, addr) =
        (only(&[Rdma, Tcp]).local_addr(lab::client_ip().into()), at("auto", &listener));
    assert_eq!(chosen(&client, &addr, &listener).await, Rdma);
    // TCP takes the loopback interface, and the link carries nothing.
    lab::configure("ip rule add pref 1 ipproto tcp lookup local");
    let _cut = [Netem::on("lab0", "loss 100%"), Netem::on("lab1", "loss 100%")];
    let start = Instant::now();
    let connected = client.connect(&addr).await;
    lab::configure("ip rule del pref 1");
    assert_eq!(connected.unwrap().transport(), Tcp);
    // Between the 2 s of a quiet machine and the 5 s that a client with no TCP would wait.
    assert!(start.elapsed() < Duration::from_millis(4500));
}
