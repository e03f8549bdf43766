//! Runs each example as a user would.

mod guide;
mod support;

use std::time::{Duration, Instant};

use verbstream::Config;

use crate::support::{Server, example, on_each_transport, output};

async fn demo_shows_batches_backlog_and_rate(addr: &str) {
    let output = output("demo", addr).await;
    for part in ["batches", "backlog", "messages/s", "all checked and in order"] {
        assert!(output.contains(part), "{output}");
    }
}

async fn echo_server_answers_each_client(addr: &str) {
    let server = Server::start("echo_server", &[addr]).await;
    for _ in 0..2 {
        assert_eq!(output("echo_client", &server.addr).await, "hello 1\nhello 2\nhello 3\n");
    }
}

async fn feed_ends_with_the_newest_tick_for_the_slow_and_the_late(addr: &str) {
    let output = output("feed", addr).await;
    let line = |name| output.lines().find(|line| line.starts_with(name)).unwrap();
    assert!(
        line("the slow").contains("to 19999") && !line("the slow").ends_with("skipped 0"),
        "{output}"
    );
    assert!(
        line("the late").contains("to 19999") && !line("the late").contains("from 0 "),
        "{output}"
    );
    assert!(line("the one that left").contains("read"));
}

async fn frames_reach_the_viewer_in_order(addr: &str) {
    let mut viewer = Server::start("frames", &["view", addr]).await;
    let camera = example("frames").args(["film", &viewer.addr]).status().await.unwrap();
    for row in 0..12 {
        assert_eq!(
            viewer.output.next_line().await.unwrap(),
            Some(format!("the line is in row {row}"))
        );
    }
    assert!(camera.success() && viewer.process.wait().await.unwrap().success());
}

async fn metrics_exports_each_counter(addr: &str) {
    let output = output("metrics", addr).await;
    let values = |name: &str| {
        let series = output.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
        let mut values: Vec<u64> =
            series.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
        values.sort_unstable();
        values
    };
    assert_eq!(values("verbstream_peers"), [2], "{output}");
    assert_eq!(values("verbstream_queue_messages_total"), [43]);
    assert_eq!(values("verbstream_queue_bytes_total"), [215]);
    assert_eq!(values("verbstream_peer_messages_total"), [3, 40]);
    assert_eq!(values("verbstream_peer_bytes_total"), [15, 200]);
    assert_eq!(values("verbstream_peer_paused"), [0, 0]);
    assert_eq!(values("verbstream_sent_messages_total"), [3, 40]);
    assert_eq!(values("verbstream_sent_bytes_total"), [6, 80]);
}

async fn http2_greets_each_name(addr: &str) {
    let expected = "HTTP/2.0 200 OK: hello, Ada\nHTTP/2.0 200 OK: hello, Grace\n";
    assert_eq!(output("http2", addr).await, expected);
}

async fn key_value_answers_all_but_the_stalled_client(addr: &str) {
    let expected = "set colour teal: ok\nget colour: teal\nget colour: teal\nget size: (none)\n\
                    help: say `set KEY VALUE` or `get KEY`\n\
                    the client that never read was cut off: PeerLost\n";
    assert_eq!(output("key_value", addr).await, expected);
}

async fn page_cache_serves_many_readers(addr: &str) {
    let server = Server::start("page_cache", &["serve", addr]).await;
    let read = async |page: u32| {
        let output = example("page_cache")
            .args(["read", &server.addr, &page.to_string(), "1023"])
            .output()
            .await
            .unwrap();
        assert_eq!(
            String::from_utf8_lossy(&output.stdout),
            format!("this is page {page}\nthis is page 1023\n"),
            "{output:?}"
        );
    };
    futures::future::join_all((0..3).map(read)).await;
}

async fn pipeline_shouts_the_warnings(addr: &str) {
    assert_eq!(output("pipeline", addr).await, "WARN: DISK IS SLOW\nWARN: LINK FLAPPED\n");
}

async fn give_way_pauses_for_requests(addr: &str) {
    let output = output("give_way", addr).await;
    assert!(output.ends_with("to 24 requests\n") && !output.contains("way 0 times"), "{output}");
}

on_each_transport!(
    demo_shows_batches_backlog_and_rate,
    echo_server_answers_each_client,
    feed_ends_with_the_newest_tick_for_the_slow_and_the_late,
    frames_reach_the_viewer_in_order,
    http2_greets_each_name,
    key_value_answers_all_but_the_stalled_client,
    metrics_exports_each_counter,
    page_cache_serves_many_readers,
    pipeline_shouts_the_warnings,
    give_way_pauses_for_requests,
);

/// The server runs under each profile of `lab/profiles.c` that has connections, with numbered arms.
#[tokio::test]
#[ignore = "needs a RoCE device"]
async fn echo_server_answers_every_50_ms_on_each_card() {
    /// Far above an emulated round trip, and half of the 2 s after which the link's tick would answer.
    const STALL: Duration = Duration::from_secs(1);
    let lines = include_str!("../../lab/profiles.c").lines();
    let cards = lines.filter_map(|line| line.strip_prefix("    {\"")?.split('"').next());
    let cards = Vec::from_iter(cards.filter(|&card| card != "efa"));
    assert!(cards.contains(&"mlx5") && std::env::var("LD_PRELOAD").unwrap().contains("shim"));
    for card in cards {
        let mut command = example("echo_server");
        let server =
            Server::spawn(command.arg("rdma://192.0.2.2:0").env("LAB_PROFILE", card)).await;
        let config = Config::new().local_addr([192, 0, 2, 1].into());
        let (mut rx, tx) = config.connect(server.addr.as_str()).await.unwrap().into_split();
        for n in 0..10_u8 {
            tokio::time::sleep(Duration::from_millis(50)).await;
            let sent = Instant::now();
            tx.send(&[n]).await.unwrap();
            let answer = tokio::time::timeout(STALL, rx.recv()).await;
            assert!(sent.elapsed() < STALL, "request {n} stalled under {card}");
            assert_eq!(answer.unwrap().unwrap().unwrap(), [n]);
        }
    }
}

#[tokio::test]
async fn mutual_tls_refuses_a_stranger_and_outlives_a_restart() {
    let program = example("mutual_tls").as_std().get_program().to_owned();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/mutual_tls.sh");
    let ran = tokio::process::Command::new("timeout")
        .args(["60", script])
        .arg(program)
        .output()
        .await
        .unwrap();
    let output = String::from_utf8_lossy(&ran.stdout);
    assert!(ran.status.success(), "{ran:?}");
    for part in ["PermissionDenied", "lost the server", "REQUEST 10"] {
        assert!(output.contains(part), "{output}");
    }
}
