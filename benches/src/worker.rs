//! The `worker` subcommand: one end of a measurement, or both for a profiler.

use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};
use verbstream_workloads::{Job, Outcome, Role, announce, stamp_and_check};

use crate::links;
use crate::links::long_path::Relay;
use crate::links::options::LinkOptions;
use crate::links::remote_memory::{self, Operation};
use crate::links::udp::{self, ReceiverKind};
use crate::machine::Cores;
use crate::process::{PairRunner, Ready};

/// What carries the messages.
#[derive(Clone, Copy, Debug, ValueEnum)]
enum Link {
    /// The transport that --address names
    Verbstream,
    /// That transport as a byte stream
    ByteStream,
    /// RDMA reads of the server's memory; rate only
    RemoteRead,
    /// RDMA writes to it; rate only
    RemoteWrite,
    /// Random spans of its --region; rate only
    Spans,
    /// The same spans, copied within one process
    SpansMemcpy,
    /// The same, through a `TcpStream`
    SpansTcp,
    /// That transport, with a feed to --peers subscribers; rate or hand-over
    Feed,
    /// The same with libzmq's PUB
    ZmqFeed,
    /// That transport, with --peers in one queue
    FanIn,
    /// The guide's server, with --peers clients that each await a burst of --send-batch; rate only
    Echo,
    /// The same, with a task and a `UnixStream` for each client
    EchoUnix,
    /// The same with a `TcpStream`
    EchoTcp,
    /// The key-value example, with --peers pipelining clients and a quiet one; rate only
    KeyValue,
    /// The same, with a task and a `Framed<UnixStream>` for each client
    KeyValueFramed,
    /// verbstream's udp://, on loopback; rate or paced
    Udp,
    /// The same sender, to a loop of Tokio's `UdpSocket::recv`
    UdpSocket,
    /// Tokio's `UnixStream`, with no framing
    UnixStream,
    /// Tokio's `Framed<UnixStream>`
    Framed,
    /// Tokio's `TcpStream`, with no framing
    TcpStream,
    /// Tokio's `Framed<TcpStream>`
    FramedTcp,
    /// libzmq's PUSH and PULL sockets
    Zmq,
    /// A bare ring in shared memory
    Ring,
    /// A counter in one cache line; ping-pong only
    CacheLine,
    /// An eventfd each way, awaited through Tokio; ping-pong only
    Eventfd,
    /// Nothing: the server makes the messages and checks them
    Nothing,
}

#[derive(Args, Debug)]
#[command(args_override_self = true)]
pub(crate) struct Worker {
    #[command(flatten)]
    job: Job,
    /// What carries the messages
    #[arg(long, default_value = "verbstream")]
    link: Link,
    /// Runs only this end, here, and leaves the pinning to you
    #[arg(long)]
    role: Option<Role>,
    /// Where the server listens
    #[arg(long, default_value = "shm://verbstream-bench")]
    address: String,
    /// Has the client reach its server over TCP through a relay with this round trip
    #[arg(long)]
    round_trip_ms: Option<u64>,
    /// The core of the server, then those of the client [default: the first two allowed]
    #[arg(long, value_delimiter = ',')]
    cpus: Vec<usize>,
    #[command(flatten)]
    options: LinkOptions,
}

impl Worker {
    pub(crate) fn run(self) -> Result<()> {
        match self.role {
            Some(role) => Ok(self.run_end(role)?.print()?),
            None => self.run_both(),
        }
    }

    fn run_end(self, role: Role) -> Result<Outcome> {
        let Self { job, link, mut address, options, round_trip_ms, .. } = self;
        job.begin()?;
        let round_trip = round_trip_ms.filter(|_| role == Role::Client).map(Duration::from_millis);
        let _relay = round_trip.map(|it| Relay::start(&mut address, it)).transpose()?;
        // So that `perf report --sort comm` tells the two apart.
        rustix::thread::set_name(if role == Role::Server { c"server" } else { c"client" })?;
        let threads = std::thread::available_parallelism()?.get().min(job.writers.into());
        let runtime = match threads {
            1 => tokio::runtime::Builder::new_current_thread().enable_all().build()?,
            _ => tokio::runtime::Builder::new_multi_thread()
                .worker_threads(threads)
                .thread_name("writer")
                .enable_all()
                .build()?,
        };
        // A spawned task, as in a service; Tokio wakes the future of `block_on` by another path.
        runtime.block_on(runtime.spawn(async move {
            match link {
                Link::Verbstream => links::verbstream::run(&job, role, &address, options).await,
                Link::ByteStream => {
                    links::byte_stream::run_verbstream(&job, role, &address, options).await
                }
                Link::RemoteRead => {
                    remote_memory::run(Operation::Read, &job, role, &address, options).await
                }
                Link::RemoteWrite => {
                    remote_memory::run(Operation::Write, &job, role, &address, options).await
                }
                Link::Spans => links::spans::run(&job, role, &address, options).await,
                Link::SpansMemcpy => links::spans::run_memcpy(&job, role, &address, options).await,
                Link::SpansTcp => links::spans::run_tcp(&job, role, &address, options).await,
                Link::Feed => links::verbstream::run_feed(&job, role, &address, options).await,
                Link::ZmqFeed => links::zmq::run_feed(&job, role, &address, options.peers).await,
                Link::FanIn => links::fan_in::run(&job, role, &address, options).await,
                Link::Echo => links::echo::run(&job, role, &address, options.peers).await,
                Link::EchoUnix => links::echo::run_unix(&job, role, &address, options.peers).await,
                Link::EchoTcp => links::echo::run_tcp(&job, role, &address, options.peers).await,
                Link::KeyValue => links::key_value::run(&job, role, &address, options.peers).await,
                Link::KeyValueFramed => {
                    links::key_value::run_framed(&job, role, &address, options.peers).await
                }
                Link::Udp => {
                    udp::run(ReceiverKind::Verbstream, &job, role, &address, options).await
                }
                Link::UdpSocket => {
                    udp::run(ReceiverKind::Tokio, &job, role, &address, options).await
                }
                Link::UnixStream => links::byte_stream::run_unix(&job, role, &address).await,
                Link::Framed => links::framed::run(&job, role, &address).await,
                Link::TcpStream => {
                    links::byte_stream::run_tcp(&job, role, &address, options.tls).await
                }
                Link::FramedTcp => links::framed::run_tcp(&job, role, &address, options.tls).await,
                Link::Zmq => links::zmq::run(&job, role, &address).await,
                Link::Ring => links::ring::run(&job, role, &address).await,
                Link::CacheLine => links::cache_line::run(&job, role, &address),
                Link::Eventfd => links::eventfd::run(&job, role, &address).await,
                Link::Nothing if role == Role::Client => Ok(Outcome::default()),
                Link::Nothing => {
                    announce(&address);
                    stamp_and_check(&job)
                }
            }
        }))?
    }

    /// Starts this same command line twice, once for each role.
    fn run_both(self) -> Result<()> {
        let program = std::env::current_exe()?;
        let [server, client] = ["server", "client"].map(|role| {
            let mut command = Command::new(&program);
            command.args(std::env::args_os().skip(1)).args(["--role", role]);
            command
        });
        let timeout = Duration::from_secs(self.job.timeout);
        let runner = PairRunner { cores: Cores::choose(&self.cpus)?, timeout };
        let finished = runner.run(server, Ready::Announces, client)?;
        for (role, output) in [("server", finished.server), ("client", finished.client)] {
            output.lines().for_each(|line| println!("{role}: {line}"));
        }
        Ok(())
    }
}
