//! The rows over UDP on loopback: each size with and without GSO, for its rate and its CPU time.

use super::row::Bound::{AtLeast, AtMost};
use super::row::{Case, Metric, Program, Row, RowKind, SUBJECT, Timed, Transport};

const TOKIO: &str = "UdpSocket::recv";
const SPEAD2: &str = "spead2";

/// What the sender sends.
struct Traffic {
    size: u32,
    gso: bool,
    /// The packets of a trial, for verbstream and for its peers: about a tenth of a second's worth.
    counts: [u64; 2],
    /// A pace that every receiver keeps up with.
    interval_us: u64,
}

const TRAFFIC: [Traffic; 6] = [
    Traffic { size: 64, gso: true, counts: [1_600_000, 200_000], interval_us: 2 },
    Traffic { size: 1472, gso: true, counts: [400_000, 160_000], interval_us: 2 },
    Traffic { size: 8192, gso: true, counts: [80_000, 64_000], interval_us: 10 },
    Traffic { size: 64, gso: false, counts: [48_000, 48_000], interval_us: 10 },
    Traffic { size: 1472, gso: false, counts: [48_000, 48_000], interval_us: 10 },
    Traffic { size: 8192, gso: false, counts: [32_000, 32_000], interval_us: 10 },
];

pub(super) fn rows() -> Vec<Row> {
    TRAFFIC.iter().flat_map(|traffic| [traffic.rate(), traffic.cpu()]).collect()
}

impl Traffic {
    fn rate(&self) -> Row {
        let mut timed = Timed::new(Metric::MessagesPerSecond, 3, self.cases("rate", self.counts));
        if self.gso && self.size <= 1472 {
            timed = timed.target(AtLeast(3.0), TOKIO);
        }
        let note = "Where a receiver loses nothing at full speed, the figure is the sender's limit: \
                    on loopback its core also delivers each packet, and cuts those for a receiver \
                    without GRO. The CPU time is the receiver's, at that rate.";
        self.row("", "the highest rate without loss", note, timed)
    }

    fn cpu(&self) -> Row {
        let work = format!("paced --interval-us {}", self.interval_us);
        let cases = self.cases(&work, [150_000 / self.interval_us; 2]);
        let timed = Timed::new(Metric::ReceiverCpuSeconds, 5, cases)
            .target(AtMost(1.0), TOKIO)
            .target(AtMost(1.0), SPEAD2);
        let title = format!("the receiver's CPU time at {} k/s", 1000 / self.interval_us);
        let note = "The sender sends what is due once a millisecond. verbstream also takes each \
                    packet's source and arrival time, and spead2 copies its payload into a heap.";
        self.row("-cpu", &title, note, timed)
    }

    fn cases(&self, work: &str, [ours, theirs]: [u64; 2]) -> Vec<Case> {
        let work =
            format!("{work} --size {}{}", self.size, if self.gso { "" } else { " --no-gso" });
        vec![
            Case::worker(SUBJECT, ours, format!("{work} --link udp --wait sleep")),
            Case::worker("verbstream, Wait::Adaptive", ours, format!("{work} --link udp")),
            Case::worker(TOKIO, theirs, format!("{work} --link udp-socket")),
            Case::new(SPEAD2, theirs, Program::Spead2(format!("{work} --link udp"))),
        ]
    }

    fn row(&self, suffix: &str, what: &str, note: &'static str, timed: Timed) -> Row {
        let (tag, words) = if self.gso { ("-gso", "with") } else { ("", "without") };
        Row {
            name: format!("udp-{}{tag}{suffix}", self.size).leak(),
            title: format!("udp, {} B {words} GSO, {what}", self.size).leak(),
            note,
            transport: Transport::Udp,
            kind: RowKind::Timed(timed),
        }
    }
}
