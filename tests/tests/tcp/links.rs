//! A link between two network namespaces, from which nothing can leave.

use std::process::Command;
use std::time::{Duration, Instant};

use tokio::time::timeout;
use verbstream::{Config, ErrorKind};
use verbstream_tests::*;

const INSIDE: &str = "VERBSTREAM_TEST_IN_NAMESPACE";
/// The least that TCP has.
const LINK_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// Starts test `name` again under `unshare`, and runs `test` there.
pub(crate) fn in_namespace(name: &str, test: impl Future<Output = ()> + Send + 'static) {
    if std::env::var_os(INSIDE).is_some() {
        shell("ip link set lo up");
        return run(Flavor::CurrentThread, test);
    }
    let output = Command::new("unshare")
        .args(["--map-root-user", "--net"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", name])
        .env(INSIDE, "1")
        .output()
        .expect("install util-linux");
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains(" 1 passed"), "{said}");
}

/// A peer in another namespace that has flushed `count` messages, which `rule` has shaped. Our end of
/// the link is `near`.
pub(crate) async fn distant_peer(
    scheme: &str,
    config: Config,
    rule: &str,
    count: u64,
) -> (Peer, verbstream::Connection) {
    let listener = config.listen(format!("{scheme}://0.0.0.0:7471")).await.unwrap();
    let script = format!(
        "ip link add name far type veth peer name near netns $PPID
         nsenter --target $PPID --net sh -ec 'ip address add 192.0.2.2/24 dev near; ip link set near up'
         ip address add 192.0.2.1/24 dev far
         ip link set far up
         tc qdisc add dev far root {rule}
         exec \"$0\" {scheme}://192.0.2.2:7471 send={count}"
    );
    let mut command = tokio::process::Command::new("unshare");
    command.args(["--net", "sh", "-ec", &script, env!("CARGO_BIN_EXE_peer")]);
    let (peer, accepted) = tokio::join!(Peer::start(&mut command), listener.accept());
    assert_eq!(peer.report, "ok");
    (peer, accepted.unwrap())
}

async fn connect(config: Config) -> (Peer, End) {
    let (peer, connection) =
        distant_peer("tcp", config.link_timeout(LINK_TIMEOUT), "pfifo", 3).await;
    (peer, connection.into())
}

#[test]
fn a_cut_link_is_an_error_after_what_had_arrived() {
    in_namespace("links::a_cut_link_is_an_error_after_what_had_arrived", async {
        let (_peer, End { mut rx, tx }) = connect(Config::new()).await;
        // A queue of no packets drops each without a word.
        shell("tc qdisc add dev near root pfifo limit 0");
        let cut = Instant::now();
        assert_error(&tx.closed().await, ErrorKind::TimedOut, &["link_timeout"]);
        // Far above the bound, which a loaded machine may miss, and far below TCP's own.
        assert!(cut.elapsed() < 4 * LINK_TIMEOUT);
        expect_numbers(&mut rx, 0..3).await;
        assert_eq!(rx.recv().await.unwrap_err().kind(), ErrorKind::TimedOut);
    });
}

#[test]
fn a_link_that_goes_down_fails_a_flush() {
    in_namespace("links::a_link_that_goes_down_fails_a_flush", async {
        let (_peer, End { rx: _rx, tx }) = connect(Config::new()).await;
        shell("ip link set near down");
        tx.send(&patterned(0, 100 * KIB)).await.unwrap();
        assert_eq!(tx.flush().await.unwrap_err().kind(), ErrorKind::TimedOut);
    });
}

#[test]
fn a_stopped_peer_whose_window_is_closed_is_not_a_dead_one() {
    in_namespace("links::a_stopped_peer_whose_window_is_closed_is_not_a_dead_one", async {
        let (peer, End { rx: _rx, tx }) = connect(Config::new()).await;
        peer.stop();
        // Within its credit, and beyond its socket's buffer.
        tx.send_batch(vec![[0; 16 * KIB]; 15]).await.unwrap();
        let _ = timeout(LINK_TIMEOUT / 4, tx.send_batch(vec![[0; 16 * KIB]; 40])).await;
        // Nothing may happen here, and only the passing of the timeout can show that.
        assert!(timeout(LINK_TIMEOUT * 3, tx.closed()).await.is_err());
        shell("ss -tno | grep -q persist");
        peer.resume();
        tx.flush().await.unwrap();
    });
}

#[test]
fn a_slow_link_that_drops_packets_loses_no_message() {
    in_namespace("links::a_slow_link_that_drops_packets_loses_no_message", async {
        let rule = "tbf rate 8mbit burst 4k limit 8k";
        let (peer, mut connection) = distant_peer("tcp", Config::new(), rule, 50_000).await;
        let (rx, _) = connection.split();
        expect_numbers(rx, 0..50_000).await;
        peer.finish().await;
        expect_end(rx).await;
    });
}
