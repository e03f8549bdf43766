//! The rows over shared memory.

use super::row::Bound::{AtLeast, AtMost, Below};
use super::row::{
    Bound, Case, ECHO_NOTE, FEED_NOTE, Metric, Program, Row, RowKind, SPANS_NOTE, SUBJECT, Timed,
    Transport,
};

const RUNS: u32 = 5;
const SWEEP_RUNS: u32 = 3;

/// By default UCX cuts a message into segments of 8 KiB, and longer ones are faster. Above 65,535
/// bytes their length wraps, and `ucx_perftest` then counts messages that arrive empty.
const UCX_LONG_SEGMENTS: &[(&str, &str)] =
    &[("UCX_POSIX_SEG_SIZE", "33000"), ("UCX_RNDV_THRESH", "inf")];

pub(super) fn rows() -> Vec<Row> {
    vec![
        batch(),
        mixed(),
        single(),
        one_at_a_time(),
        stream(),
        busy_latency(),
        paced_latency(),
        sleep_latency(),
        bandwidth("shm-4k", "shm, 4 KiB", 4 << 10, &[]),
        bandwidth("shm-64k", "shm, 64 KiB", 64 << 10, UCX_LONG_SEGMENTS),
        large("shm-1m", "shm, `send` of 1 MiB", 1 << 20),
        large("shm-16m", "shm, `send` of 16 MiB", 16 << 20),
        loans("shm-loan-64k", "shm, loans of 64 KiB", 64 << 10),
        loans("shm-loan-1m", "shm, loans of 1 MiB", 1 << 20),
        loans("shm-loan-16m", "shm, loans of 16 MiB", 16 << 20),
        hand_over(),
        row(
            "shm-spans-4k",
            "shm, spans of 4 KiB",
            SPANS_NOTE,
            Timed::spans(4 << 10, ("memcpy", "spans-memcpy"), &[]),
        ),
        row(
            "shm-spans-64k",
            "shm, spans of 64 KiB",
            SPANS_NOTE,
            Timed::spans(64 << 10, ("memcpy", "spans-memcpy"), &[]),
        ),
        feed("shm-feed-1", "shm, 64 B, a feed to 1 subscriber", 1),
        feed("shm-feed-4", "shm, 64 B, a feed to 4 subscribers", 4),
        feed("shm-feed-16", "shm, 64 B, a feed to 16 subscribers", 16),
        feed_of_loans(),
        size_sweep(),
        byte_streams(
            "shm-io-latency",
            "shm, `into_io()`, 64 B round trips",
            "ping-pong",
            64_000,
            Metric::MedianOneWaySeconds,
            AtMost(0.333),
        ),
        byte_streams(
            "shm-io-64k",
            "shm, `into_io()`, writes of 64 KiB",
            "rate --size 65536",
            32_000,
            Metric::BytesPerSecond { size: 64 << 10 },
            AtLeast(3.0),
        ),
        row(
            "shm-fan-in",
            "shm, 64 B, one busy peer of 1,000 in one queue",
            "Batches of 64. Each idle peer has exchanged one message.",
            Timed::fan_in(RUNS, 1_000, 32_000_000, 0.8),
        ),
        echo("shm-echo-1", "shm, echo server, 1 client", (1, 1), [1_000_000, 50_000], 15.0),
        echo("shm-echo-64", "shm, echo server, 64 clients", (64, 1), [2_000_000, 200_000], 10.0),
        echo(
            "shm-echo-1000",
            "shm, echo server, 1,000 clients",
            (1_000, 1),
            [2_000_000, 200_000],
            6.0,
        ),
        echo(
            "shm-echo-64x64",
            "shm, echo server, 64 clients, bursts of 64",
            (64, 64),
            [32_000_000, 12_800_000],
            5.0,
        ),
        echo(
            "shm-echo-1000x64",
            "shm, echo server, 1,000 clients, bursts of 64",
            (1_000, 64),
            [160_000_000, 12_800_000],
            4.0,
        ),
        echo(
            "shm-echo-1000x64-first",
            "shm, the same in its first second",
            (1_000, 64),
            [12_800_000; 2],
            2.0,
        ),
        key_value("shm-kv-1", "shm, key-value server, 1 pipelining client", 1),
        key_value("shm-kv-64", "shm, key-value server, 64 pipelining clients", 64),
        key_value("shm-kv-1000", "shm, key-value server, 1,000 pipelining clients", 1_000),
        batch_sweep(),
        writer_sweep(),
        Row {
            name: "shm-costs",
            title: "shm, 64 B, costs for each message",
            note: "The batch size is that of both `send_batch` and `next_batch`; 1 is `send`. \
                   Instructions include the making and checking of the payload.",
            transport: Transport::Shm,
            kind: RowKind::Costs { count: 1 << 20, instructions: true },
        },
    ]
}

fn row(name: &'static str, title: &'static str, note: &'static str, timed: Timed) -> Row {
    Row { name, title, note, transport: Transport::Shm, kind: RowKind::Timed(timed) }
}

fn ucx(name: &'static str, count: u64, arguments: &str) -> Case {
    Case::new(name, count, Program::Ucx { arguments: arguments.into(), environment: &[] })
}

fn ucx_rate() -> Case {
    ucx("UCX", 3_200_000, "-t ucp_am_bw -s 64")
}

fn ucx_rate_copying() -> Case {
    ucx("UCX, copying out", 3_200_000, "-t ucp_am_bw -s 64 -y")
}

fn batch() -> Row {
    let cases = vec![
        Case::worker(SUBJECT, 32_000_000, "rate --send-batch 64"),
        ucx_rate(),
        ucx_rate_copying(),
        Case::worker("Framed<UnixStream>", 6_400_000, "rate --send-batch 64 --link framed"),
        Case::worker("bare ring", 32_000_000, "rate --send-batch 64 --link ring"),
        Case::worker("no transport", 32_000_000, "rate --send-batch 64 --link nothing"),
    ];
    row(
        "shm-batch",
        "shm, 64 B, `send_batch` and `next_batch(64)`",
        "UCX has no batch call, and reads the payload only when copying out. \"No transport\" is one core making \
         and checking the messages: the harness's own cost.",
        Timed::new(Metric::MessagesPerSecond, RUNS, cases).target(AtLeast(12.0), "UCX"),
    )
}

fn mixed() -> Row {
    let work = "mixed --send-batch 64";
    let cases = vec![
        Case::worker(SUBJECT, 19_200_000, work),
        ucx_rate(),
        ucx_rate_copying(),
        Case::worker("Framed<UnixStream>", 3_200_000, format!("{work} --link framed")),
    ];
    row(
        "shm-mixed",
        "shm, 16 to 112 B, `send_batch` and `next_batch(64)`",
        "No two neighbours have one length, and the mean is 64 B. UCX's messages all have 64 B.",
        Timed::new(Metric::MessagesPerSecond, RUNS, cases).target(AtLeast(8.0), "UCX"),
    )
}

fn one_at_a_time() -> Row {
    let work = "rate --send-batch 64 --receive-batch 1";
    let cases = vec![
        Case::worker(SUBJECT, 19_200_000, work),
        Case::worker("no pre-fetch", 3_200_000, format!("{work} --prefetch 0")),
        ucx_rate(),
        ucx_rate_copying(),
    ];
    row(
        "shm-next-1",
        "shm, 64 B, `send_batch` and `next_batch(1)`",
        "With no pre-fetch, each call polls the ring.",
        Timed::new(Metric::MessagesPerSecond, RUNS, cases)
            .target(AtLeast(6.0), "UCX")
            .target(AtLeast(3.0), "no pre-fetch"),
    )
}

fn stream() -> Row {
    let cases = vec![
        Case::worker(SUBJECT, 12_800_000, "rate --send-batch 64 --stream"),
        ucx_rate(),
        ucx_rate_copying(),
    ];
    row(
        "shm-stream",
        "shm, 64 B, `send_batch` and `into_stream()`",
        "The stream yields owned messages, so it copies each, as UCX does when copying out.",
        Timed::new(Metric::MessagesPerSecond, RUNS, cases).target(AtLeast(4.0), "UCX"),
    )
}

fn echo(
    name: &'static str,
    title: &'static str,
    (clients, burst): (u32, u64),
    counts: [u64; 2],
    least: f64,
) -> Row {
    row(
        name,
        title,
        ECHO_NOTE,
        Timed::echo(clients, burst, counts, ("UnixStream", "echo-unix"), least),
    )
}

fn key_value(name: &'static str, title: &'static str, clients: u32) -> Row {
    let case = |name, count, link| {
        Case::worker(name, count, format!("rate --link {link} --peers {clients}"))
    };
    let cases = vec![
        case(SUBJECT, 12_800_000, "key-value"),
        case("Framed<UnixStream>", 6_400_000, "key-value-framed"),
    ];
    row(
        name,
        title,
        "Requests a second. Each client keeps two bursts of 256 in flight, and one request in eight \
         is a `set`. A quiet client times one `get` about every millisecond.",
        Timed::new(Metric::MessagesPerSecond, RUNS, cases).target(AtLeast(3.0), "Framed"),
    )
}

fn single() -> Row {
    let cases = vec![
        Case::worker(SUBJECT, 9_600_000, "rate"),
        ucx_rate(),
        ucx_rate_copying(),
        Case::new("iceoryx2", 640_000, Program::Iceoryx2("rate".into())),
        Case::worker("Framed<UnixStream>", 192_000, "rate --link framed"),
        Case::worker("bare ring", 12_800_000, "rate --link ring"),
    ];
    row(
        "shm-send",
        "shm, 64 B, one `send().await` each",
        "UCX reads the payload only when copying out. The bare ring has one writer and never sleeps, so it needs \
         neither an atomic claim nor a barrier.",
        Timed::new(Metric::MessagesPerSecond, RUNS, cases).target(AtLeast(5.0), "UCX"),
    )
}

fn busy_latency() -> Row {
    let cases = vec![
        Case::worker(SUBJECT, 320_000, "ping-pong --wait busy"),
        ucx("UCX", 320_000, "-t ucp_am_lat -s 64"),
        ucx("UCX, copying out", 320_000, "-t ucp_am_lat -s 64 -y"),
        Case::new("iceoryx2", 320_000, Program::Iceoryx2("ping-pong".into())),
        Case::worker("Framed<UnixStream>", 6_400, "ping-pong --link framed"),
        Case::worker("bare cache line", 320_000, "ping-pong --link cache-line"),
    ];
    row(
        "shm-latency",
        "shm, 64 B latency, `Wait::Busy`",
        "Half of a round trip. UCX reads the payload only when copying out, the cache line carries none, and \
         `Framed` sleeps.",
        Timed::new(Metric::MedianOneWaySeconds, RUNS, cases)
            .target(AtMost(1.0), "UCX, copying out")
            .target(Below(1.0), "UCX")
            .target(Below(1.0), "iceoryx2"),
    )
}

fn paced_latency() -> Row {
    let cases = vec![
        Case::worker(SUBJECT, 25_600, "paced --interval-us 10"),
        Case::worker("Wait::Busy", 25_600, "paced --interval-us 10 --wait busy"),
    ];
    row(
        "shm-paced",
        "shm, latency, the default `Wait`, a message every 10 µs",
        "From before the send to after the check, on a clock that both processes share.",
        Timed::new(Metric::MedianOneWaySeconds, RUNS, cases).target(AtMost(1.5), "Wait::Busy"),
    )
}

fn sleep_latency() -> Row {
    // The pause lets the server fall asleep before each ping.
    let case =
        |name, rest| Case::worker(name, 3_200, format!("ping-pong --interval-us 100 {rest}"));
    let cases = vec![
        case(SUBJECT, "--wait sleep"),
        case("bare eventfd", "--link eventfd"),
        case("Framed<UnixStream>", "--link framed"),
    ];
    let timed = Timed { from_sleep: true, ..Timed::new(Metric::MedianOneWaySeconds, RUNS, cases) };
    row(
        "shm-sleep",
        "shm, latency from sleep",
        "Half of a round trip, one every 100 µs. The eventfd carries no payload and is never read.",
        timed.target(AtMost(1.15), "bare eventfd"),
    )
}

fn byte_streams(
    name: &'static str,
    title: &'static str,
    work: &str,
    count: u64,
    metric: Metric,
    bound: Bound,
) -> Row {
    let case = |name, link| Case::worker(name, count, format!("{work} --link {link}"));
    let cases = vec![case(SUBJECT, "byte-stream"), case("UnixStream", "unix-stream")];
    row(
        name,
        title,
        "Both copy what they read into a buffer. With the default `Wait`, verbstream polls before it sleeps.",
        Timed::new(metric, RUNS, cases).target(bound, "UnixStream"),
    )
}

fn bandwidth(
    name: &'static str,
    title: &'static str,
    size: u32,
    tuning: &'static [(&'static str, &'static str)],
) -> Row {
    let count = (3 << 30) / u64::from(size);
    let tuned = |name, more: &str| {
        let arguments = format!("-t ucp_am_bw -s {size}{more}");
        Case::new(name, count, Program::Ucx { arguments, environment: tuning })
    };
    let mut cases = vec![
        Case::worker(SUBJECT, count, format!("rate --size {size}")),
        ucx("UCX", count, &format!("-t ucp_am_bw -s {size}")),
    ];
    if !tuning.is_empty() {
        cases.push(tuned("UCX, long segments", ""));
    }
    cases.extend([
        tuned("UCX, copying out", " -y"),
        Case::worker("Framed<UnixStream>", count / 4, format!("rate --size {size} --link framed")),
        Case::worker("bare ring", count, format!("rate --size {size} --link ring")),
    ]);
    cases.extend(ucx_reading(&format!("rate --size {size}"), count));
    row(
        name,
        title,
        "`ucx_perftest` reads the payload only when copying out; all the others read every byte. \
         The target is judged against UCX's best figure.",
        Timed::new(Metric::BytesPerSecond { size }, RUNS, cases).target(AtLeast(1.0), "UCX"),
    )
}

/// UCX's ways to move a message that is then read: one copy by the kernel, or shared memory.
fn ucx_reading(work: &str, count: u64) -> [Case; 2] {
    let case = |name, environment| {
        Case::new(name, count, Program::UcxPeer { arguments: work.into(), environment })
    };
    [
        case("UCX, one copy, read", &[("UCX_TLS", "posix,cma")][..]),
        case("UCX, segments, read", UCX_LONG_SEGMENTS),
    ]
}

fn large(name: &'static str, title: &'static str, size: u32) -> Row {
    let count = (2 << 30) / u64::from(size);
    let (work, arguments) = (format!("rate --size {size}"), format!("-t ucp_am_bw -s {size} -y"));
    let mut cases = vec![
        Case::worker(SUBJECT, count, &work),
        Case::new(
            "UCX, copying out",
            count,
            Program::Ucx { arguments, environment: UCX_LONG_SEGMENTS },
        ),
    ];
    cases.extend(ucx_reading(&work, count));
    row(
        name,
        title,
        "Each receiver reads every byte, but for `ucx_perftest`, which only copies them out.",
        Timed::new(Metric::BytesPerSecond { size }, RUNS, cases).target(AtLeast(1.0), "UCX"),
    )
}

fn loans(name: &'static str, title: &'static str, size: u32) -> Row {
    let (work, count) = (format!("loans --size {size}"), (2 << 30) / u64::from(size));
    let mut cases = vec![
        Case::worker(SUBJECT, count, &work),
        Case::worker("with a pool of four", count, format!("{work} --loan-pool {}", 4 * size)),
        Case::new("iceoryx2", count, Program::Iceoryx2(work.clone())),
    ];
    cases.extend(ucx_reading(&work, count));
    row(
        name,
        title,
        "Every byte is written and read. iceoryx2 and UCX keep two messages in flight.",
        Timed::new(Metric::BytesPerSecond { size }, RUNS, cases)
            .target(AtLeast(0.95), "iceoryx2")
            .target(AtLeast(1.3), "UCX"),
    )
}

fn hand_over() -> Row {
    let work = |size: u32| format!("hand-over --size {size}");
    let cases = vec![
        Case::worker(SUBJECT, 640_000, work(4 << 20)),
        Case::worker("256 KiB", 640_000, work(256 << 10)),
        Case::new("iceoryx2", 320_000, Program::Iceoryx2(work(4 << 20) + " --buffer 16")),
    ];
    row(
        "shm-hand-over",
        "shm, loans of 4 MiB, payload untouched",
        "Only the first 64 bytes are written and read.",
        Timed::new(Metric::MessagesPerSecond, RUNS, cases)
            .target(AtLeast(0.667), "256 KiB")
            .target(AtLeast(1.0), "iceoryx2"),
    )
}

fn size_sweep() -> Row {
    let cases = (3..=11).map(|power| 1 << (2 * power)).flat_map(|size: u32| {
        let count = ((1 << 29) / u64::from(size)).min(1_600_000);
        [
            Case::worker(SUBJECT, count, format!("rate --size {size}")).at(size),
            ucx("UCX, copying out", count, &format!("-t ucp_am_bw -s {size} -y")).at(size),
        ]
    });
    let timed = Timed::new(Metric::BytesPerSecond { size: 64 }, SWEEP_RUNS, cases.collect());
    row(
        "shm-sweep-size",
        "shm, one `send().await` each, by message size",
        "Both receivers read every byte.",
        Timed { axis: Some("bytes"), ..timed },
    )
}

fn batch_sweep() -> Row {
    let cases = (0..=10).map(|power| 1 << power).flat_map(|n| {
        let arguments = format!("rate --send-batch 64 --receive-batch {n}");
        let count = if n < 8 { 6_400_000 } else { 12_800_000 };
        [
            Case::worker("pre-fetch", count, &arguments).at(n),
            Case::worker("no pre-fetch", count, format!("{arguments} --prefetch 0")).at(n),
        ]
    });
    let timed = Timed::new(Metric::MessagesPerSecond, SWEEP_RUNS, cases.collect());
    row(
        "shm-sweep-n",
        "shm, 64 B, `next_batch(n)`",
        "The sender uses `send_batch` with 64 messages throughout.",
        Timed { axis: Some("n"), ..timed },
    )
}

fn writer_sweep() -> Row {
    let cases = (1..=8).flat_map(|writers| {
        let arguments = format!("rate --writers {writers}");
        [
            Case::worker("shared context", 4_800_000, &arguments).at(writers),
            Case::worker("own contexts", 4_800_000, format!("{arguments} --own-contexts"))
                .at(writers),
        ]
    });
    let timed = Timed::new(Metric::MessagesPerSecond, SWEEP_RUNS, cases.collect());
    row(
        "shm-sweep-writers",
        "shm, 64 B, several writers, one `send().await` each",
        "Writers are tasks, on a thread for each core of the client. With one such core they take \
         turns and never contend.",
        Timed { axis: Some("writers"), ..timed },
    )
}

fn feed(name: &'static str, title: &'static str, subscribers: u32) -> Row {
    let count = 1_280_000 / u64::from(subscribers);
    let mut timed = Timed::feed(subscribers, [32 * count, count], 3.0);
    timed.cases.push(Case::new(
        "iceoryx2",
        count,
        Program::Iceoryx2(format!("rate --send-batch 64 --subscribers {subscribers}")),
    ));
    row(name, title, FEED_NOTE, timed.target(AtLeast(3.0), "iceoryx2"))
}

fn feed_of_loans() -> Row {
    let work = "hand-over --size 4194304";
    let cases = vec![
        Case::worker(SUBJECT, 50_000, format!("{work} --link feed --peers 16")),
        Case::new(
            "iceoryx2",
            50_000,
            Program::Iceoryx2(format!("{work} --subscribers 16 --buffer 4")),
        ),
    ];
    let timed = Timed::new(Metric::MessagesPerSecond, RUNS, cases).target(AtLeast(1.0), "iceoryx2");
    row("shm-feed-loans", "shm, loans of 4 MiB to 16 subscribers", FEED_NOTE, timed)
}
