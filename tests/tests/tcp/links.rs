//! A link between two network namespaces, from which nothing can leave.

use std::process::Command;
use std::time::{Duration, Instant};

use tokio::time::timeout;
use verbstream::{Config, ErrorKind};
use verbstream_tests::*;

const INSIDE: &str = "VERBSTREAM_TEST_IN_NAMESPACE";
/// The least that TCP has.
const LINK_TIMEOUT: Duration = Duration::from_secs(2);

imitate_gvisor!();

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
        // The guest runs as root under `chroot`, where no user namespace can be made.
        .args((!lab::is_inside()).then_some("--map-root-user"))
        .args(["--net", "--mount"])
        .arg(std::env::current_exe().unwrap())
        .args(["--include-ignored", "--exact", name])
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
fn a_cut_link_is_found_without_the_kernels_counters() {
    in_namespace("links::a_cut_link_is_found_without_the_kernels_counters", async {
        IS_GVISOR.set(true);
        let (_peer, End { rx: _rx, tx }) = connect(Config::new()).await;
        // A peer that reads nothing is not dead, which only the passing of the timeout can show.
        tx.send_batch(vec![[0; 16 * KIB]; 15]).await.unwrap();
        assert!(timeout(LINK_TIMEOUT * 3 / 2, tx.closed()).await.is_err());
        shell("ip neighbour replace 192.0.2.1 dev near lladdr 02:00:00:00:00:01");
        let error = timeout(4 * LINK_TIMEOUT, tx.closed()).await.unwrap();
        assert_error(&error, ErrorKind::TimedOut, &["link_timeout"]);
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

#[test]
fn a_link_that_is_cut_while_the_window_is_closed_is_an_error() {
    in_namespace("links::a_link_that_is_cut_while_the_window_is_closed_is_an_error", async {
        let (peer, End { rx: _rx, tx }) = connect(Config::new()).await;
        peer.stop();
        let cut_once_closed = tokio::task::spawn_blocking(|| {
            shell("until ss -tno | grep -q persist; do :; done");
            // What leaves is lost beyond this host, which a full queue here would not imitate.
            shell("ip neighbour replace 192.0.2.1 dev near lladdr 02:00:00:00:00:01");
        });
        let (sent, cut) = tokio::join!(tx.send_batch(vec![[0; 16 * KIB]; 200]), cut_once_closed);
        cut.unwrap();
        assert_error(&sent.unwrap_err(), ErrorKind::TimedOut, &["link_timeout"]);
    });
}

#[test]
#[ignore = "needs the lab"]
fn a_link_with_delay_and_loss_loses_no_message_and_fails_once_cut() {
    in_namespace("links::a_link_with_delay_and_loss_loses_no_message_and_fails_once_cut", async {
        let rule = "netem delay 40ms 10ms loss 3%";
        let config = Config::new().link_timeout(3 * LINK_TIMEOUT);
        let (_peer, connection) = distant_peer("tcp", config, rule, 20_000).await;
        let End { mut rx, tx } = connection.into();
        shell(&format!("tc qdisc add dev near root {rule}"));
        expect_numbers(&mut rx, 0..20_000).await;
        tx.send(&patterned(0, 200 * KIB)).await.unwrap();
        tx.flush().await.unwrap();
        shell("tc qdisc replace dev near root netem loss 100%");
        assert_eq!(rx.recv().await.unwrap_err().kind(), ErrorKind::TimedOut);
    });
}

#[test]
fn a_large_message_may_change_once_sent_though_the_socket_took_only_part() {
    in_namespace(
        "links::a_large_message_may_change_once_sent_though_the_socket_took_only_part",
        async {
            shell("echo 65536 65536 65536 >/proc/sys/net/ipv4/tcp_wmem");
            let (tx, mut rx) = Transport::Tcp.one_way().await;
            for n in 0..8 {
                let mut message = patterned(n, 200 * KIB + n as usize * 50_001);
                tx.send(&message).await.unwrap();
                message.fill(0);
                expect_numbers(&mut rx, n..n + 1).await;
            }
        },
    );
}
