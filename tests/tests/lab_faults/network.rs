//! A link that is slow, one that loses, delays and reorders packets, and one that is cut.

use std::collections::HashSet;
use std::fs;
use std::time::Duration;

use futures::future::join_all;
use tokio::join;
use verbstream::remote::{Access, Region};
use verbstream::{Config, Error, ErrorKind, SendQueue, Wait};
use verbstream_tests::*;

use crate::ends::*;
use crate::isolation::{configure, undo_with};

faults!(
    a_bad_link_loses_doubles_and_reorders_nothing: MultiThread [connection, queue, plain],
    a_bad_link_drops_datagrams_and_damages_none: CurrentThread [datagrams],
    a_slow_link_is_no_fault_and_damages_nothing: CurrentThread [connection, queue],
    large_messages_cross_a_slow_link_and_a_bad_one: CurrentThread [connection],
    flushes_cross_a_peer_that_is_busy_sending: MultiThread [connection, queue],
    a_cut_link_fails_a_flush_and_a_shutdown: CurrentThread [connection, queue],
    a_cut_link_fails_an_end_that_sends_now_and_then: CurrentThread [connection],
    a_cut_link_fails_busy_and_idle_ends_in_the_set_time: MultiThread [connection, queue],
    a_cut_link_fails_both_ends_in_ten_seconds_by_default: CurrentThread [connection],
    a_cut_link_ends_a_handshake_in_the_set_time: CurrentThread [connection, datagrams],
);
// iWARP has no atomics, and a plain peer there answers no probe.
faults!(roce;
    a_cut_link_fails_a_plain_sender: CurrentThread [plain],
    a_lost_neighbour_fails_a_sender_and_is_found_again: CurrentThread [connection, plain],
    a_shutdown_waits_for_loans_while_they_move_and_no_longer: CurrentThread [connection],
    a_mended_link_keeps_packets_in_order: MultiThread [connection],
    a_bad_link_runs_each_remote_operation_once: CurrentThread [connection],
    a_read_among_lost_messages_is_whole_or_fails: CurrentThread [connection],
    memory_is_exposed_behind_lost_packets: CurrentThread [connection, queue],
);

const BAD: &str = "loss 5% delay 2ms reorder 10%";
pub(crate) const CUT: &str = "loss 100%";
pub(crate) const MEND: &str =
    "for n in 0 1; do tc qdisc del dev lab$n parent 1:1 2>/dev/null || true; done";
/// It also sets the time before a lost packet is sent again.
const LINK_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) async fn impair(how: &str) {
    undo_with(MEND);
    configure(&["lab0", "lab1"].map(|interface| Netem::applying(interface, how)).concat()).await;
}

fn config() -> Config {
    Config::new().link_timeout(LINK_TIMEOUT)
}

/// The small windows. A wide one would queue an acknowledgement for longer than the device retries.
fn for_slow_links() -> Config {
    config().queue_depth(64)
}

#[track_caller]
fn assert_link_died(error: &Error) {
    // The device's retries and the keepalive run out at about the same time.
    assert!(matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::TimedOut), "{error}");
    assert!(error.is_fatal());
}

pub(crate) async fn a_bad_link_loses_doubles_and_reorders_nothing(kind: Kind) {
    const COUNT: u64 = 200;
    // Soft-iWARP ends a plain connection that is probed while it has sends stuck behind a loss, so
    // there the probes come last.
    let probes_last = lab::is_iwarp() && !kind.is_ours();
    let config =
        if probes_last { config().link_timeout(Duration::from_secs(600)) } else { config() };
    let Flow { mut near, mut far, .. } = kind.open(&with_receives(kind, config)).await;
    impair(BAD).await;
    let send = async |tx: &SendQueue| {
        for n in 0..COUNT {
            let len = if n % 50 == 1 { 40 * KIB } else { 8 + n as usize * 131 % (4 * KIB) };
            tx.send(&patterned(n, len.min(tx.max_message_size()))).await.unwrap();
        }
        if !probes_last {
            tx.flush().await.unwrap();
        }
    };
    join!(
        send(&near.tx),
        send(&far.tx),
        expect_numbers(&mut near.rx, 0..COUNT),
        expect_numbers(&mut far.rx, 0..COUNT),
    );
    near.tx.flush().await.and(far.tx.flush().await).unwrap();
    if kind.is_ours() {
        for (tx, rx) in [(&near.tx, &mut far.rx), (&far.tx, &mut near.rx)] {
            tx.shutdown().await.unwrap();
            assert!(matches!(outcome(rx, COUNT).await, (COUNT, None)));
        }
    }
}

async fn a_bad_link_runs_each_remote_operation_once(kind: Kind) {
    let Flow { near, far, .. } = kind.open(&config()).await;
    let (ours, theirs) = (near.tx.remote_memory().unwrap(), far.tx.remote_memory().unwrap());
    let access = Access::READ | Access::WRITE | Access::ATOMIC;
    let exposure = theirs.expose(Region::new(64 * KIB).unwrap(), access).await.unwrap();
    let (target, pool) = (exposure.descriptor(), ours.pool(1, 64 * KIB).await.unwrap());
    impair(BAD).await;

    let added = join_all((0..100).map(|_| ours.fetch_add(target, 0, 1))).await;
    assert!(added.into_iter().map(Result::unwrap).eq(0..100));
    let mut written = pool.acquire().await;
    written.set_len(64 * KIB).unwrap();
    written.copy_from_slice(&patterned(7, 64 * KIB));
    ours.write(target, 0, written).await.unwrap();
    assert!(*exposure.revoke().await.unwrap() == *patterned(7, 64 * KIB));
}

/// Soft-RoCE ends the connection when a late acknowledgement interrupts the answer to a read, and
/// reports that read as a success.
async fn a_read_among_lost_messages_is_whole_or_fails(kind: Kind) {
    const LEN: usize = 32 * KIB;
    for _ in 0..3 {
        let Flow { near, far, .. } = kind.open(&config()).await;
        let (ours, theirs) = (near.tx.remote_memory().unwrap(), far.tx.remote_memory().unwrap());
        let mut region = Region::new(LEN).unwrap();
        region.copy_from_slice(&patterned(7, LEN));
        let exposure = theirs.expose(region, Access::READ).await.unwrap();
        let pool = ours.pool(1, LEN).await.unwrap();
        impair("delay 5ms reorder 25%").await;
        for n in 0..20 {
            let mut buffer = pool.acquire().await;
            buffer.set_len(LEN).unwrap();
            buffer.fill(0);
            let sent = near.tx.send(&numbered(n)).await;
            match sent.and(ours.read(exposure.descriptor(), 0, buffer).await) {
                Ok(read) => assert!(*read == *patterned(7, LEN), "read {n} is damaged"),
                Err(error) => {
                    assert_link_died(&error);
                    break;
                }
            }
        }
        configure(MEND).await;
    }
}

/// Soft-RoCE would run the bind of a window again when it resends the packets before it.
async fn memory_is_exposed_behind_lost_packets(kind: Kind) {
    let Flow { mut near, far, .. } = kind.open(&config()).await;
    let remote = far.tx.remote_memory().unwrap();
    impair(BAD).await;
    for n in 0..12 {
        far.tx.send(&patterned(n, 16 * KIB)).await.unwrap();
        let exposure = remote.expose(Region::new(KIB).unwrap(), Access::READ).await.unwrap();
        exposure.revoke().await.unwrap();
        expect_numbers(&mut near.rx, n..n + 1).await;
    }
}

async fn a_bad_link_drops_datagrams_and_damages_none(kind: Kind) {
    const COUNT: u64 = 500;
    let Flow { near, mut far, .. } = kind.open(&config()).await;
    impair(BAD).await;
    near.tx.send_batch((0..COUNT).map(|n| patterned(n, KIB))).await.unwrap();
    near.tx.flush().await.unwrap();
    configure(MEND).await;
    near.tx.send(&patterned(COUNT, KIB)).await.unwrap();
    let mut seen = HashSet::new();
    while !seen.contains(&COUNT) {
        let message = far.rx.recv().await.unwrap().unwrap();
        assert!(*message == *patterned(number(&message), KIB) && seen.insert(number(&message)));
    }
    assert!((COUNT / 2..=COUNT).contains(&(seen.len() as u64)), "{} arrived", seen.len());
}

/// On the slow one, they together take longer than the link's timeout.
async fn large_messages_cross_a_slow_link_and_a_bad_one(kind: Kind) {
    for (rule, count, len) in [("rate 4mbit", 4, 560 * KIB), (BAD, 6, 70 * KIB)] {
        let Flow { near, mut far, .. } = kind.open(&for_slow_links().loan_pool(2 * MIB)).await;
        impair(rule).await;
        near.tx
            .send_batch((0..count).map(|n| patterned(n, if n == 2 { 8 } else { len })))
            .await
            .unwrap();
        near.tx.flush().await.unwrap();
        assert_eq!(far.rx.waiting().unwrap() as u64, count);
        expect_numbers(&mut far.rx, 0..count).await;

        configure(MEND).await;
    }
}

async fn a_shutdown_waits_for_loans_while_they_move_and_no_longer(kind: Kind) {
    crate::shim::impose("mlx5");
    // Under a profile, nothing guards against what Soft-RoCE does when it resends packets.
    let config = for_slow_links()
        .link_timeout(Duration::from_secs(120))
        .loan_pool(4 * MIB)
        .close_timeout(Duration::from_secs(3));
    let (slow, cut) = (kind.open(&config).await, kind.open(&config).await);
    for (Flow { near, mut far, .. }, is_cut) in [(slow, false), (cut, true)] {
        impair("rate 8mbit").await;
        near.tx.send(&patterned(0, 4 * MIB)).await.unwrap();
        if is_cut {
            let cut = async {
                // By then an end mark that did not wait for the loan would have completed.
                tokio::time::sleep(Duration::from_millis(1500)).await;
                far.tx.abort();
            };
            assert!(join!(near.tx.shutdown(), cut).0.is_err());
        } else {
            near.tx.shutdown().await.unwrap();
            expect_numbers(&mut far.rx, 0..1).await;
        }
        configure(MEND).await;
    }
}

/// The window takes longer to cross than the link's timeout, and nobody reads, so no credit returns.
pub(crate) async fn a_slow_link_is_no_fault_and_damages_nothing(kind: Kind) {
    const COUNT: u64 = 60;
    let Flow { near, mut far, .. } = kind.open(&for_slow_links()).await;
    impair("rate 2mbit").await;
    let sending = async {
        near.tx.send_batch((0..COUNT).map(|n| patterned(n, 16_000))).await.unwrap();
        near.tx.shutdown().await.unwrap();
    };
    // A queue lends its window only to a peer whose messages are taken.
    if kind == Kind::Queue {
        join!(sending, expect_numbers(&mut far.rx, 0..COUNT));
    } else {
        sending.await;
        assert!(matches!(outcome(&mut far.rx, 0).await, (COUNT, None)));
    }
}

/// Soft-iWARP would end the connection if a flush asked with an empty read.
pub(crate) async fn flushes_cross_a_peer_that_is_busy_sending(kind: Kind) {
    let Flow { mut near, far, .. } = kind.open(&config()).await;
    let End { mut rx, tx } = far;
    impair("rate 20mbit").await;
    let flooding = tokio::spawn(async move { flood(&near.tx, 0).await });
    let reading = tokio::spawn(async move { outcome(&mut rx, 0).await });
    for n in 0..20 {
        tx.send(&numbered(n)).await.unwrap();
        tx.flush().await.unwrap();
        assert_eq!(number(&near.rx.try_recv().unwrap()), n);
    }
    assert!(!flooding.is_finished() && !reading.is_finished());
}

pub(crate) async fn a_cut_link_fails_a_flush_and_a_shutdown(kind: Kind) {
    let Flow { near, mut far, .. } = kind.open(&config()).await;
    queue(&near.tx, 0..1).await;
    expect_numbers(&mut far.rx, 0..1).await;
    impair(CUT).await;
    near.tx.send(&numbered(1)).await.unwrap();
    far.tx.send(&numbered(0)).await.unwrap();
    let ending = async { join!(near.tx.flush(), far.tx.shutdown()) };
    let (flushed, shut) = within(LINK_TIMEOUT, "failing", ending).await;
    assert_link_died(&flushed.unwrap_err());
    assert_link_died(&shut.unwrap_err());
}

/// On iWARP such sends go on completing.
async fn a_cut_link_fails_an_end_that_sends_now_and_then(kind: Kind) {
    let flow = kind.open(&config()).await;
    impair(CUT).await;
    let trickle = async {
        loop {
            if let Err(error) = flow.near.tx.send(b"tick").await {
                return error;
            }
            tokio::time::sleep(LINK_TIMEOUT / 20).await;
        }
    };
    assert_link_died(&within(LINK_TIMEOUT, "failing", trickle).await);
}

pub(crate) async fn a_cut_link_fails_busy_and_idle_ends_in_the_set_time(kind: Kind) {
    cut_under(kind, config(), LINK_TIMEOUT).await;
}

async fn a_cut_link_fails_both_ends_in_ten_seconds_by_default(kind: Kind) {
    cut_under(kind, Config::new(), Duration::from_secs(10)).await;
}

async fn cut_under(kind: Kind, config: Config, limit: Duration) {
    let (mut idle, Flow { near, mut far, .. }) =
        (kind.open(&config).await, kind.open(&config).await);
    // On iWARP a queue cannot expose memory.
    let ends = if lab::is_iwarp() { [&far.tx, &near.tx] } else { [&near.tx, &far.tx] };
    let [ours, theirs] = ends.map(|tx| tx.remote_memory().unwrap());
    let exposure = theirs.expose(Region::new(8).unwrap(), Access::WRITE).await.unwrap();
    let buffer = ours.pool(1, 8).await.unwrap().acquire().await;
    queue(&idle.near.tx, 0..3).await;
    let sending = tokio::spawn(async move { flood(&near.tx, 0).await });
    expect_numbers(&mut far.rx, 0..100).await;
    let receiving = tokio::spawn(async move { outcome(&mut far.rx, 100).await });

    impair(CUT).await;
    let (sent, received, written, idle_near, idle_far) = within(limit, "failing", async {
        let write = ours.write(exposure.descriptor(), 0, buffer);
        join!(
            sending,
            receiving,
            write,
            outcome(&mut idle.near.rx, 0),
            outcome(&mut idle.far.rx, 0)
        )
    })
    .await;
    assert_eq!((idle_near.0, idle_far.0), (0, 3));
    for error in [sent.ok(), received.unwrap().1, written.err(), idle_near.1, idle_far.1] {
        assert_link_died(&error.expect("a fault"));
    }
}

async fn a_cut_link_fails_a_plain_sender(kind: Kind) {
    let mut flow = kind.open(&config()).await;
    queue(&flow.far.tx, 0..3).await;
    impair(CUT).await;
    assert_link_died(&within(LINK_TIMEOUT, "failing", flood(&flow.near.tx, 0)).await);
    let (count, error) = soon("the receiver", outcome(&mut flow.near.rx, 0)).await;
    assert_eq!(count, 3);
    assert_link_died(&error.expect("a fault"));
}

/// The lab's neighbours are permanent, so no other test meets one that has stopped answering.
async fn a_lost_neighbour_fails_a_sender_and_is_found_again(kind: Kind) {
    const SERVER: &str = "192.0.2.2 dev lab0";
    // Soft-RoCE holds each of its seven tries until the kernel's search has failed, after 3 s. A plain
    // sender has no keepalive that would end that sooner.
    let limit = if kind.is_ours() { LINK_TIMEOUT } else { Duration::from_secs(7 * 3) };
    let mut server = kind.serve(&config(), lab::server_ip(), 0).await;
    let (near, _tx) = server.join().await;
    impair(CUT).await;
    undo_with(&format!("ip neighbour replace {SERVER} lladdr $(cat /sys/class/net/lab1/address)"));
    configure(&format!("ip neighbour change {SERVER} nud failed")).await;
    assert_link_died(&within(limit, "failing", flood(&near.tx, 0)).await);

    // What waits for the neighbour goes with its entry.
    configure(&format!("ip neighbour flush to {SERVER} nud all; {MEND}")).await;
    let mut flow = kind.open(&Config::new()).await;
    queue(&flow.near.tx, 0..3).await;
    expect_numbers(&mut flow.far.rx, 0..3).await;
}

async fn a_cut_link_ends_a_handshake_in_the_set_time(kind: Kind) {
    let (limit, mut server) =
        (Duration::from_secs(1), kind.serve(&config(), lab::server_ip(), 0).await);
    impair(CUT).await;
    let config = Config::new().handshake_timeout(limit);
    let error = within(limit, "connecting", kind.dial(&config, server.port)).await.unwrap_err();
    assert_error(&error, ErrorKind::TimedOut, &["handshake_timeout"]);
    configure(MEND).await;
    // TCP goes on with the abandoned request, so that listener may yet accept it.
    if lab::is_iwarp() {
        server = kind.serve(&Config::new(), lab::server_ip(), 0).await;
    }
    server.assert_serves().await;
}

/// Tests under a card's profile rely on it, since nothing there guards against a repeated bind.
async fn a_mended_link_keeps_packets_in_order(kind: Kind) {
    const COUNT: u64 = 1000;
    let overtaken = || {
        [lab::client_device(), lab::server_device()].map(|device| {
            let counters = format!("/sys/class/infiniband/{device}/ports/1/hw_counters");
            fs::read_to_string(format!("{counters}/out_of_seq_request")).unwrap()
        })
    };
    impair("delay 1ms").await;
    configure(MEND).await;
    let Flow { near, far, .. } = kind.open(&Config::new().wait(Wait::Sleep)).await;
    let before = overtaken();
    let exchange = |End { mut rx, tx }| async move {
        let messages = (0..COUNT).map(|n| patterned(n, 8 * KIB));
        join!(tx.send_batch(messages), expect_numbers(&mut rx, 0..COUNT)).0.unwrap();
        (rx, tx)
    };
    let _ends =
        tokio::try_join!(tokio::spawn(exchange(near)), tokio::spawn(exchange(far))).unwrap();
    assert_eq!(overtaken(), before);
}
