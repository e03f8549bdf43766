//! The rows over TCP, on loopback.

use super::row::Bound::{AtLeast, AtMost};
use super::row::{
    Case, ECHO_NOTE, FEED_NOTE, Metric, Program, Row, RowKind, SPANS_NOTE, SUBJECT, Timed,
    Transport,
};

const RUNS: u32 = 5;
const UCX_OVER_TCP: &[(&str, &str)] = &[("UCX_TLS", "tcp"), ("UCX_NET_DEVICES", "lo")];
const FRAMED: &str = "Framed<TcpStream>";
const BARE: &str = "TcpStream";

pub(super) fn rows() -> Vec<Row> {
    vec![
        batches("tcp-batch", "tcp, 64 B, batches of 64", "rate --send-batch 64"),
        batches("tcp-mixed", "tcp, 16 to 112 B, batches of 64", "mixed --send-batch 64"),
        single(),
        round_trip(),
        echo("tcp-echo-1", "tcp, echo server, 1 client", 1, 1),
        echo("tcp-echo-64", "tcp, echo server, 64 clients", 64, 1),
        echo("tcp-echo-1000", "tcp, echo server, 1,000 clients", 1_000, 1),
        echo("tcp-echo-64x64", "tcp, echo server, 64 clients, bursts of 64", 64, 64),
        echo("tcp-echo-1000x64", "tcp, echo server, 1,000 clients, bursts of 64", 1_000, 64),
        bandwidth("tcp-64k", "tcp, 64 KiB", 64 << 10),
        bandwidth("tcp-1m", "tcp, 1 MiB", 1 << 20),
        long_path("tcp-far-4k", "tcp, 64 MiB as 4 KiB, 10 ms round trip", 4 << 10),
        long_path("tcp-far-1m", "tcp, 64 MiB as 1 MiB, 10 ms round trip", 1 << 20),
        row(
            "tcp-spans-4k",
            "tcp, spans of 4 KiB",
            SPANS_NOTE,
            Timed::spans(4 << 10, (BARE, "spans-tcp"), UCX_OVER_TCP),
        ),
        row(
            "tcp-spans-64k",
            "tcp, spans of 64 KiB",
            SPANS_NOTE,
            Timed::spans(64 << 10, (BARE, "spans-tcp"), UCX_OVER_TCP),
        ),
        row(
            "tcp-feed-16",
            "tcp, 64 B, a feed to 16 subscribers",
            FEED_NOTE,
            Timed::feed(16, [640_000, 64_000], 2.0),
        ),
        under_tls(
            "tls-batch",
            "tls, 64 B, batches of 64",
            "rate --send-batch 64",
            ("Framed<TlsStream>", "framed-tcp"),
            [6_400_000, 1_920_000],
            3.0,
        ),
        under_tls(
            "tls-1m",
            "tls, 1 MiB",
            "rate --size 1048576",
            ("TlsStream", "tcp-stream"),
            [512; 2],
            0.9,
        ),
        row(
            "tcp-fan-in",
            "tcp, 64 B, one busy peer of 1,000 in one queue",
            "Batches of 64. Each idle peer has exchanged one message.",
            Timed::fan_in(RUNS, 1_000, 6_400_000, 0.9),
        ),
    ]
}

fn row(name: &'static str, title: &'static str, note: &'static str, timed: Timed) -> Row {
    Row { name, title, note, transport: Transport::Tcp, kind: RowKind::Timed(timed) }
}

fn batches(name: &'static str, title: &'static str, work: &str) -> Row {
    let cases = vec![
        Case::worker(SUBJECT, 6_400_000, work),
        Case::worker(FRAMED, 1_920_000, format!("{work} --link framed-tcp")),
    ];
    let timed = Timed::new(Metric::MessagesPerSecond, RUNS, cases).target(AtLeast(4.0), FRAMED);
    row(name, title, "`Framed` is flushed after every 64.", timed)
}

fn echo(name: &'static str, title: &'static str, clients: u32, burst: u64) -> Row {
    let count = burst * if clients == 1 { 30_000 } else { 150_000 };
    row(name, title, ECHO_NOTE, Timed::echo(clients, burst, [count; 2], (BARE, "echo-tcp"), 1.0))
}

fn under_tls(
    name: &'static str,
    title: &'static str,
    work: &str,
    (peer, link): (&'static str, &str),
    counts: [u64; 2],
    least: f64,
) -> Row {
    let cases = vec![
        Case::worker(SUBJECT, counts[0], format!("{work} --tls")),
        Case::worker(peer, counts[1], format!("{work} --tls --link {link}")),
    ];
    row(
        name,
        title,
        "The peer is tokio-rustls. Both use ring, with TLS 1.3.",
        Timed::new(Metric::MessagesPerSecond, RUNS, cases).target(AtLeast(least), peer),
    )
}

fn single() -> Row {
    let cases = vec![
        Case::worker(SUBJECT, 3_200_000, "rate"),
        Case::new("libzmq", 640_000, Program::Zmq("rate --link zmq".into())),
        Case::new(
            "UCX",
            64_000,
            Program::Ucx { arguments: "-t ucp_am_bw -s 64".into(), environment: UCX_OVER_TCP },
        ),
    ];
    let timed = Timed::new(Metric::MessagesPerSecond, RUNS, cases);
    row(
        "tcp-send",
        "tcp, 64 B, one `send().await` each",
        "libzmq has PUSH and PULL sockets, and its I/O thread shares the core of its caller.",
        timed.target(AtLeast(1.0), "libzmq").target(AtLeast(5.0), "UCX"),
    )
}

fn round_trip() -> Row {
    let cases = vec![
        Case::worker(SUBJECT, 10_000, "ping-pong --wait sleep"),
        Case::worker(BARE, 10_000, "ping-pong --link tcp-stream"),
    ];
    let timed = Timed::new(Metric::MedianOneWaySeconds, RUNS, cases).target(AtMost(1.15), BARE);
    row(
        "tcp-round-trip",
        "tcp, 64 B latency, sleeping",
        "Half of a round trip. Both have `TCP_NODELAY`.",
        timed,
    )
}

fn bandwidth(name: &'static str, title: &'static str, size: u32) -> Row {
    let (work, count) = (format!("rate --size {size}"), (1 << 30) / u64::from(size));
    let cases = vec![
        Case::worker(SUBJECT, count, &work),
        Case::worker(BARE, count, format!("{work} --link tcp-stream")),
    ];
    let timed = Timed::new(Metric::BytesPerSecond { size }, RUNS, cases).target(AtLeast(0.9), BARE);
    row(name, title, "The bare stream has no framing, and reads into one buffer.", timed)
}

fn long_path(name: &'static str, title: &'static str, size: u32) -> Row {
    let (work, count) =
        (format!("rate --size {size} --round-trip-ms 10"), (64 << 20) / u64::from(size));
    let cases = vec![
        Case::worker(SUBJECT, count, &work),
        Case::worker(BARE, count, format!("{work} --link tcp-stream")),
    ];
    let timed = Timed::new(Metric::BytesPerSecond { size }, RUNS, cases);
    let note = "A relay on the client's core delays the bytes. Neither has TCP's slow start.";
    row(name, title, note, timed.target(AtLeast(0.83), BARE))
}
