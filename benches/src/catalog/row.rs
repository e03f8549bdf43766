//! A row of the report: its cases, and the targets between them.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The name of the case that a row's targets are about.
pub(crate) const SUBJECT: &str = "verbstream";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transport {
    Shm,
    Rdma,
    Udp,
    Tcp,
}

/// One table of the report.
pub(crate) struct Row {
    pub(crate) name: &'static str,
    pub(crate) title: &'static str,
    /// What a reader must know to compare the figures.
    pub(crate) note: &'static str,
    pub(crate) transport: Transport,
    pub(crate) kind: RowKind,
}

pub(crate) enum RowKind {
    /// Cases that are timed in turn.
    Timed(Timed),
    /// What one message costs, counted over this many.
    Costs { count: u64, instructions: bool },
}

pub(crate) struct Timed {
    pub(crate) metric: Metric,
    pub(crate) runs: u32,
    /// In a sweep, the name of what varies.
    pub(crate) axis: Option<&'static str>,
    /// Whether verbstream's figure counts only if it slept for every message.
    pub(crate) from_sleep: bool,
    pub(crate) cases: Vec<Case>,
    pub(crate) targets: Vec<Target>,
}

impl Timed {
    pub(super) fn new(metric: Metric, runs: u32, cases: Vec<Case>) -> Self {
        Self { metric, runs, axis: None, from_sleep: false, cases, targets: Vec::new() }
    }

    /// One busy peer among `peers`, against that peer alone.
    pub(super) fn fan_in(runs: u32, peers: u32, count: u64, least: f64) -> Self {
        let work = "rate --send-batch 64";
        let cases = vec![
            Case::worker(SUBJECT, count, format!("{work} --link fan-in --peers {peers}")),
            Case::worker("that peer alone", count, format!("{work} --link fan-in")),
            Case::worker("a connection of its own", count, work),
        ];
        Self::new(Metric::MessagesPerSecond, runs, cases)
            .target(Bound::AtLeast(least), "that peer alone")
    }

    /// The guide's server with so many `clients`, against a task for each `socket`.
    pub(super) fn echo(
        clients: u32,
        burst: u64,
        counts: [u64; 2],
        (socket, link): (&'static str, &str),
        least: f64,
    ) -> Self {
        let work = format!("rate --peers {clients} --send-batch {burst} --link");
        let cases = vec![
            Case::worker(SUBJECT, counts[0], format!("{work} echo")),
            Case::worker(socket, counts[1], format!("{work} {link}")),
        ];
        Self::new(Metric::MessagesPerSecond, 5, cases).target(Bound::AtLeast(least), socket)
    }

    /// Random spans of 1 GiB, 16 MiB in a call, against the `bare` link and against UCX.
    pub(super) fn spans(
        size: u32,
        (bare, link): (&'static str, &str),
        environment: &'static [(&'static str, &'static str)],
    ) -> Self {
        let (work, count) = (
            format!("rate --size {size} --send-batch {} --link", (16 << 20) / size),
            (1 << 30) / u64::from(size),
        );
        let ucx = Program::Ucx { arguments: format!("-t ucp_get -s {size}"), environment };
        let cases = vec![
            Case::worker(SUBJECT, count, format!("{work} spans")),
            Case::worker(bare, count, format!("{work} {link}")),
            Case::new("UCX", count / 8, ucx),
        ];
        Self::new(Metric::BytesPerSecond { size }, 5, cases)
            .target(Bound::AtLeast(0.9), bare)
            .target(Bound::AtLeast(1.0), "UCX")
    }

    /// Batches of 64 B to so many `subscribers`, against libzmq.
    pub(super) fn feed(subscribers: u32, [ours, theirs]: [u64; 2], least: f64) -> Self {
        let work = format!("rate --send-batch 64 --peers {subscribers}");
        let cases = vec![
            Case::worker(SUBJECT, ours, format!("{work} --link feed")),
            Case::new("libzmq", theirs, Program::Zmq(format!("{work} --link zmq-feed"))),
        ];
        Self::new(Metric::MessagesPerSecond, 5, cases).target(Bound::AtLeast(least), "libzmq")
    }

    pub(super) fn target(mut self, bound: Bound, against: &'static str) -> Self {
        self.targets.push(Target { bound, against });
        self
    }
}

/// The one statistic by which all the cases of a row are compared.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Metric {
    MessagesPerSecond,
    /// In a sweep, the size is what varies.
    BytesPerSecond {
        size: u32,
    },
    MedianOneWaySeconds,
    MeanRoundTripSeconds,
    ReceiverCpuSeconds,
}

impl Metric {
    pub(crate) fn higher_is_better(self) -> bool {
        matches!(self, Self::MessagesPerSecond | Self::BytesPerSecond { .. })
    }
}

/// A bound on verbstream's figure divided by a peer's.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Bound {
    AtLeast(f64),
    AtMost(f64),
    Below(f64),
}

impl Bound {
    pub(crate) fn admits(self, ratio: f64) -> bool {
        match self {
            Self::AtLeast(bound) => ratio >= bound,
            Self::AtMost(bound) => ratio <= bound,
            Self::Below(bound) => ratio < bound,
        }
    }
}

pub(crate) struct Target {
    pub(crate) bound: Bound,
    /// It is judged against the best of the cases whose names start with this.
    pub(crate) against: &'static str,
}

pub(crate) struct Case {
    pub(crate) name: &'static str,
    /// In a sweep, the value of what varies.
    pub(crate) at: Option<u32>,
    /// Timed messages in a run; chosen so that one takes a few tenths of a second.
    pub(crate) count: u64,
    pub(crate) program: Program,
}

impl Case {
    pub(super) fn new(name: &'static str, count: u64, program: Program) -> Self {
        Self { name, at: None, count, program }
    }

    pub(super) fn worker(name: &'static str, count: u64, arguments: impl Into<String>) -> Self {
        Self::new(name, count, Program::Worker(arguments.into()))
    }

    pub(super) fn at(self, value: u32) -> Self {
        Self { at: Some(value), ..self }
    }

    /// The command, for a person to read or run.
    pub(crate) fn command(&self, count: u64) -> String {
        match &self.program {
            Program::Worker(arguments) => {
                format!("verbstream-bench worker {arguments} --count {count}")
            }
            Program::Zmq(arguments) => {
                format!("verbstream-bench worker {arguments} --count {count}")
            }
            Program::Iceoryx2(arguments) => format!("iceoryx2-peer {arguments} --count {count}"),
            Program::AsyncRdma(arguments) => format!("async-rdma-peer {arguments} --count {count}"),
            Program::Ucx { arguments, environment } => {
                format!("{}ucx_perftest {arguments} -n {count}", ucx_settings(environment))
            }
            Program::UcxPeer { arguments, environment } => {
                format!("{}ucx-peer {arguments} --count {count}", ucx_settings(environment))
            }
            Program::Bandwidth(name, arguments) => format!("{name} {arguments} -n {count}"),
            Program::RcPingPong(arguments) => format!("ibv_rc_pingpong {arguments} -n {count}"),
            Program::Spead2(arguments) => format!(
                "receiver.py, and verbstream-bench worker {arguments} --count {count} --role client"
            ),
        }
    }
}

/// A program and its arguments, apart from the count and the addresses.
pub(crate) enum Program {
    Worker(String),
    /// A worker that loads libzmq.
    Zmq(String),
    Iceoryx2(String),
    AsyncRdma(&'static str),
    Ucx {
        arguments: String,
        environment: &'static [(&'static str, &'static str)],
    },
    /// Our own program over UCX, which reads what it receives.
    UcxPeer {
        arguments: String,
        environment: &'static [(&'static str, &'static str)],
    },
    /// One of perftest's bandwidth programs, and its arguments.
    Bandwidth(&'static str, &'static str),
    RcPingPong(&'static str),
    /// spead2 as the server, and the arguments of the worker that is its client.
    Spead2(String),
}

fn ucx_settings(environment: &[(&str, &str)]) -> String {
    let settings: String =
        environment.iter().map(|(name, value)| format!("{name}={value} ")).collect();
    if settings.contains("UCX_TLS") { settings } else { format!("UCX_TLS=posix,self {settings}") }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {}", self.name, self.title)?;
        if let RowKind::Timed(timed) = &self.kind {
            for case in &timed.cases {
                writeln!(f, "  {:28} {}", case.name, case.command(case.count))?;
            }
        }
        Ok(())
    }
}

pub(super) const ECHO_NOTE: &str = "Echoes of 64 B. The clients are tasks of one thread, and each awaits all the answers \
    to its burst. The socket's server answers all of one read with one write.";

pub(super) const SPANS_NOTE: &str =
    "Random spans of 1 GiB, 16 MiB in a call. UCX reads one cached span again and again.";

pub(super) const FEED_NOTE: &str = "Messages that are published, and that every subscriber gets. One thread reads the \
    subscribers in turn, and only the number in each message.";
