//! Runs each example as a user would. `cargo test` builds them unless it is given a `--test`.

use std::process::{self, Stdio};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::time::timeout;

const DEADLINE: Duration = Duration::from_secs(60);
/// The lab's rxe1, on any free port.
const RDMA: &str = "rdma://192.0.2.2:0";

fn example(name: &str, addr: &str) -> Command {
    let deps = std::env::current_exe().unwrap().with_file_name("");
    let mut command = Command::new(deps.with_file_name("examples").join(name));
    command.arg(addr).kill_on_drop(true);
    command
}

async fn output(name: &str, addr: &str) -> String {
    let output = timeout(DEADLINE, example(name, addr).output()).await.expect("it hangs").unwrap();
    assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

async fn demo_shows_batches_backlog_and_rate(addr: &str) {
    let output = output("demo", addr).await;
    for part in ["batches", "backlog", "messages/s", "all checked and in order"] {
        assert!(output.contains(part), "{output}");
    }
}

async fn echo_server_answers_each_client(addr: &str) {
    let mut server = example("echo_server", addr).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
    let line = timeout(DEADLINE, lines.next_line()).await.expect("it hangs").unwrap().unwrap();
    let addr = line.strip_prefix("listening on ").unwrap();
    for _ in 0..2 {
        assert_eq!(output("echo_client", addr).await, "hello 1\nhello 2\nhello 3\n");
    }
    server.kill().await.unwrap();
}

async fn http2_greets_each_name(addr: &str) {
    let expected = "HTTP/2.0 200 OK: hello, Ada\nHTTP/2.0 200 OK: hello, Grace\n";
    assert_eq!(output("http2", addr).await, expected);
}

async fn key_value_answers_all_but_the_stalled_client(addr: &str) {
    let expected = "set colour teal: ok\nget colour: teal\nget colour: teal\nget size: (none)\n\
                    help: say `set KEY VALUE` or `get KEY`\n\
                    the client that never read was cut off: PeerClosed\n";
    assert_eq!(output("key_value", addr).await, expected);
}

async fn pipeline_shouts_the_warnings(addr: &str) {
    assert_eq!(output("pipeline", addr).await, "WARN: DISK IS SLOW\nWARN: LINK FLAPPED\n");
}

async fn give_way_pauses_for_requests(addr: &str) {
    let output = output("give_way", addr).await;
    assert!(output.ends_with("to 24 requests\n") && !output.contains("way 0 times"), "{output}");
}

macro_rules! on_each_transport {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use super::*;

            #[tokio::test]
            async fn shm() {
                $test(&format!("shm://{}-{}", stringify!($test), process::id())).await;
            }

            #[tokio::test]
            #[ignore = "needs an RDMA device"]
            async fn rdma() {
                $test(RDMA).await;
            }
        }
    )+};
}

on_each_transport!(
    demo_shows_batches_backlog_and_rate,
    echo_server_answers_each_client,
    http2_greets_each_name,
    key_value_answers_all_but_the_stalled_client,
    pipeline_shouts_the_warnings,
    give_way_pauses_for_requests,
);
