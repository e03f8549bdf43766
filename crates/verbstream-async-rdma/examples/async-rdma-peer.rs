//! The benchmark's rate workload over async-rdma alone, set up to go as fast as it can.

use std::alloc::Layout;
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_rdma::{
    ConnectionType, LocalMr, LocalMrReadAccess, LocalMrWriteAccess, MTU, Rdma, RdmaBuilder,
};
use clap::Parser;
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use verbstream_workloads::{Job, Role, Rx, Tx, Workload, announce};

#[path = "../tests/lab/jemalloc.rs"]
mod jemalloc;

/// Receives that are kept posted in raw mode: as many as the deepest sender can use.
const RECEIVES: u32 = 512;
/// "Try for ever", where async-rdma's default fails a sender that is 30 ms ahead.
const RNR_RETRY: u8 = 7;
/// 0.64 ms, where async-rdma's default is 5.12 ms.
const RNR_TIMER: u8 = 12;

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    job: Job,
    /// Which end to run
    #[arg(long)]
    role: Role,
    /// Where the server listens, for the exchange over TCP
    #[arg(long)]
    address: String,
    /// The client's own address
    #[arg(long)]
    client_ip: Option<IpAddr>,
    /// The device of this end
    #[arg(long)]
    device: String,
    /// The GID index of this end
    #[arg(long, default_value_t = 1)]
    gid_index: u8,
    /// Uses raw mode, in place of the default mode
    #[arg(long)]
    raw: bool,
    /// Sends that are under way at once
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=RECEIVES.into()))]
    depth: u32,
    /// Milliseconds after which async-rdma polls though it was not woken
    #[arg(long, default_value_t = 100)]
    poll_ms: u64,
}

type Operation<'a> = LocalBoxFuture<'a, io::Result<LocalMr>>;

/// Polls `operation` once, which posts it.
fn start<'a>(operation: impl Future<Output = io::Result<LocalMr>> + 'a) -> Operation<'a> {
    let mut operation = operation.boxed_local();
    match operation.as_mut().now_or_never() {
        Some(result) => async { result }.boxed_local(),
        None => operation,
    }
}

struct Sending<'a> {
    rdma: &'a Rdma,
    layout: Layout,
    raw: bool,
    depth: usize,
    under_way: VecDeque<Operation<'a>>,
}

impl Tx for Sending<'_> {
    type Error = io::Error;

    async fn send(&mut self, message: &[u8]) -> io::Result<()> {
        let full = self.under_way.len() == self.depth;
        let mut buffer = match full.then(|| self.under_way.pop_front()).flatten() {
            Some(oldest) => oldest.await?,
            None => self.rdma.alloc_local_mr(self.layout)?,
        };
        buffer.as_mut_slice().copy_from_slice(message);
        let (rdma, raw) = (self.rdma, self.raw);
        self.under_way.push_back(start(async move {
            if raw { rdma.send_raw(&buffer).await } else { rdma.send(&buffer).await }?;
            Ok(buffer)
        }));
        Ok(())
    }
}

enum Receiving<'a> {
    Raw {
        rdma: &'a Rdma,
        layout: Layout,
        posted: VecDeque<Operation<'a>>,
    },
    AsTheyCome(&'a Rdma),
    /// The default mode reorders pipelined sends, so they are sorted by their numbers.
    Sorted {
        rdma: &'a Rdma,
        next: u64,
        early: BTreeMap<u64, LocalMr>,
    },
}

impl Rx for Receiving<'_> {
    async fn receive(&mut self, _: usize, mut read: impl FnMut(&[u8])) -> Result<()> {
        let message = match self {
            Self::Raw { rdma, layout, posted } => {
                let message = posted.pop_front().context("no receive is posted")?.await?;
                posted.push_back(start(rdma.receive_raw(*layout)));
                message
            }
            Self::AsTheyCome(rdma) => rdma.receive().await?,
            Self::Sorted { rdma, next, early } => loop {
                if let Some(message) = early.remove(next) {
                    *next += 1;
                    break message;
                }
                let message = rdma.receive().await?;
                let number = *message.as_slice().first_chunk().context("a message is short")?;
                early.insert(u64::from_le_bytes(number), message);
            },
        };
        read(&message.as_slice());
        Ok(())
    }
}

async fn meet(arguments: &Arguments) -> Result<TcpStream> {
    let address: SocketAddr = arguments.address.trim_start_matches("rdma://").parse()?;
    if arguments.role == Role::Server {
        let listener = TcpListener::bind(address).await?;
        announce(listener.local_addr()?);
        return Ok(listener.accept().await?.0);
    }
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if let Some(ip) = arguments.client_ip {
        socket.bind((ip, 0).into())?;
    }
    Ok(socket.connect(address).await?)
}

/// Connects by hand, since async-rdma's own listener cannot tell which port it has picked.
async fn connect(arguments: &Arguments, socket: &mut BufReader<TcpStream>) -> Result<Rdma> {
    let mut rdma = RdmaBuilder::default()
        .set_conn_type(ConnectionType::RCIBV)
        .set_dev(&arguments.device)
        .set_gid_index(arguments.gid_index.into())
        .set_raw(arguments.raw)
        .set_max_message_length(arguments.job.size)
        .set_mtu(MTU::MTU1024)
        .set_cq_size(4 * RECEIVES)
        .set_qp_max_send_wr(2 * RECEIVES)
        .set_qp_max_recv_wr(RECEIVES)
        .set_rnr_retry(RNR_RETRY)
        .set_min_rnr_timer(RNR_TIMER)
        .set_cc_evnet_timeout(Duration::from_millis(arguments.poll_ms))
        .build()?;
    let own = serde_json::to_string(&rdma.get_qp_endpoint())? + "\n";
    socket.write_all(own.as_bytes()).await?;
    let mut peer = String::new();
    socket.read_line(&mut peer).await?;
    rdma.ibv_connect(serde_json::from_str(&peer)?).await?;
    Ok(rdma)
}

async fn wait_for_each_other(socket: &mut BufReader<TcpStream>) -> io::Result<()> {
    socket.write_u8(0).await?;
    socket.read_u8().await.map(drop)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let Arguments { job, role, raw, depth, .. } = arguments;
    job.begin()?;
    ensure!(job.workload == Workload::Rate, "this peer runs only the rate workload");

    let mut socket = BufReader::new(meet(&arguments).await?);
    let rdma = &connect(&arguments, &mut socket).await?;
    let layout = Layout::array::<u8>(job.size)?;
    let mut tx = Sending { rdma, layout, raw, depth: depth as usize, under_way: VecDeque::new() };
    let mut rx = match role {
        _ if raw => {
            let posted = (0..RECEIVES).map(|_| start(rdma.receive_raw(layout))).collect();
            Receiving::Raw { rdma, layout, posted }
        }
        Role::Server => Receiving::Sorted { rdma, next: 0, early: BTreeMap::new() },
        Role::Client => Receiving::AsTheyCome(rdma),
    };
    wait_for_each_other(&mut socket).await?;
    let outcome = verbstream_workloads::run(&job, role, &mut tx, &mut rx).await?;
    futures::future::try_join_all(tx.under_way).await?;
    wait_for_each_other(&mut socket).await?;
    Ok(outcome.print()?)
}
