//! The rows over verbs. The counts suit the emulated lab; on a card, raise them with `--scale`.

use super::row::Bound::{AtLeast, AtMost};
use super::row::{Case, Metric, Program, Row, RowKind, SUBJECT, Timed, Transport};

const RUNS: u32 = 9;

pub(super) fn rows() -> Vec<Row> {
    vec![
        single(),
        plain(),
        bandwidth(),
        loans(),
        round_trip(),
        remote("rdma-read", "rdma, 64 KiB reads", "remote-read", "ib_read_bw"),
        remote("rdma-write", "rdma, 64 KiB writes", "remote-write", "ib_write_bw"),
        spans(),
        row(
            "rdma-fan-in",
            "rdma, 64 B, one busy peer of 200 in one queue",
            "Batches of 64. Each idle peer has exchanged one message, and keeps probing its link. \
             Locked memory is unlimited, so the queue's packets are of 16 KiB.",
            Timed::fan_in(5, 200, 1_280_000, 0.8).target(AtLeast(0.9), "a connection of its own"),
        ),
        Row {
            name: "rdma-costs",
            title: "rdma, 64 B, costs for each message",
            note: "The batch size is that of both `send_batch` and `next_batch`; 1 is `send`. \
                   Soft-RoCE makes a system call for each doorbell; a card does not.",
            transport: Transport::Rdma,
            kind: RowKind::Costs { count: 1 << 17, instructions: false },
        },
    ]
}

fn row(name: &'static str, title: &'static str, note: &'static str, timed: Timed) -> Row {
    Row { name, title, note, transport: Transport::Rdma, kind: RowKind::Timed(timed) }
}

fn single() -> Row {
    let cases = vec![
        Case::worker(SUBJECT, 320_000, "rate"),
        Case::new("ib_send_bw", 16_000, Program::Bandwidth("ib_send_bw", "-s 64 -l 16 -Q 16")),
    ];
    row(
        "rdma-send",
        "rdma, 64 B, one `send().await` each",
        "The gain comes from packing many messages into one work request, which perftest does not \
         do. perftest does not read the payload.",
        Timed::new(Metric::MessagesPerSecond, RUNS, cases).target(AtLeast(10.0), "ib_send_bw"),
    )
}

fn plain() -> Row {
    let async_rdma = |name, count, arguments| Case::new(name, count, Program::AsyncRdma(arguments));
    let cases = vec![
        Case::worker(SUBJECT, 16_000, "rate --plain 64"),
        Case::new("ib_send_bw", 16_000, Program::Bandwidth("ib_send_bw", "-s 64 -l 16 -Q 16")),
        Case::worker("the default mode", 320_000, "rate"),
        // The best of each mode, among the depths tried, and a plain loop of awaited sends.
        async_rdma("async-rdma, raw, 256 under way", 4_096, "rate --raw --depth 256 --poll-ms 1"),
        async_rdma("async-rdma, raw, one at a time", 640, "rate --raw"),
        async_rdma("async-rdma, default, 8 under way", 640, "rate --depth 8 --poll-ms 1"),
    ];
    row(
        "rdma-plain",
        "rdma, 64 B, plain mode",
        "One `send().await` and one work request for each message, with receives of the message's \
         size, as perftest has. The default mode packs messages. async-rdma has deeper queues and \
         more retries than its defaults, and its target is judged against its best case.",
        Timed::new(Metric::MessagesPerSecond, RUNS, cases)
            .target(AtLeast(0.95), "ib_send_bw")
            .target(AtLeast(20.0), "async-rdma"),
    )
}

fn bandwidth() -> Row {
    let cases = vec![
        Case::worker(SUBJECT, 1_280, "rate --size 65536"),
        Case::new("ib_send_bw", 1_280, Program::Bandwidth("ib_send_bw", "-s 65536")),
    ];
    row(
        "rdma-64k",
        "rdma, 64 KiB",
        "perftest sends from one registered buffer, with no copy, and does not read the payload.",
        Timed::new(Metric::BytesPerSecond { size: 64 << 10 }, RUNS, cases)
            .target(AtLeast(0.9), "ib_send_bw"),
    )
}

fn loans() -> Row {
    let cases = vec![
        Case::worker(SUBJECT, 128, "hand-over --size 1048576"),
        Case::new("ib_read_bw", 128, Program::Bandwidth("ib_read_bw", "-s 1048576")),
    ];
    row(
        "rdma-loan",
        "rdma, loans of 1 MiB",
        "The device moves every byte, and neither program touches more than the first 64.",
        Timed::new(Metric::BytesPerSecond { size: 1 << 20 }, 5, cases)
            .target(AtLeast(0.9), "ib_read_bw"),
    )
}

fn remote(name: &'static str, title: &'static str, link: &str, peer: &'static str) -> Row {
    let cases = vec![
        Case::worker(SUBJECT, 1_280, format!("rate --link {link} --size 65536")),
        Case::new(peer, 1_280, Program::Bandwidth(peer, "-s 65536")),
    ];
    row(
        name,
        title,
        "verbstream keeps 32 operations under way, on 32 buffers, and sleeps between completions. \
         perftest posts up to 128, on one buffer, and polls. Neither reads the payload while timed.",
        Timed::new(Metric::BytesPerSecond { size: 64 << 10 }, RUNS, cases)
            .target(AtLeast(0.9), peer),
    )
}

fn spans() -> Row {
    let cases = vec![
        Case::worker(
            SUBJECT,
            8_192,
            "rate --link spans --size 4096 --send-batch 1024 --region 4194304",
        ),
        Case::new("ib_read_bw", 8_192, Program::Bandwidth("ib_read_bw", "-s 4096")),
    ];
    let timed = Timed::new(Metric::BytesPerSecond { size: 4096 }, 5, cases)
        .target(AtLeast(0.9), "ib_read_bw");
    row(
        "rdma-spans",
        "rdma, spans of 4 KiB",
        "Random spans of 4 MiB, 1,024 in a call. perftest reads one span again and again.",
        timed,
    )
}

fn round_trip() -> Row {
    let cases = vec![
        Case::worker(SUBJECT, 1_280, "ping-pong --wait sleep"),
        Case::new("ibv_rc_pingpong -e", 1_280, Program::RcPingPong("-e -s 64")),
    ];
    row(
        "rdma-round-trip",
        "rdma, 64 B round trip, sleeping",
        "The mean, since that is all that `ibv_rc_pingpong` reports. It has no warm-up, and does \
         not read the payload.",
        Timed::new(Metric::MeanRoundTripSeconds, RUNS, cases)
            .target(AtMost(1.25), "ibv_rc_pingpong"),
    )
}
