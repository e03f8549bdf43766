//! An echo service with many clients: the guide's server, and a task for each socket.
//!
//! The clients are tasks of one runtime. Each sends a burst, and awaits all of its answers.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::task::JoinSet;
use verbstream::{Connection, Listener};
use verbstream_workloads::{Job, Outcome, Role, announce};

use super::fan_in::allow_all_descriptors;

/// What the server of a socket reads at once.
const BUFFER: usize = 64 << 10;

trait Client: Send + 'static {
    /// Sends the messages of `size` bytes in `burst`, and checks their echoes.
    fn exchange(&mut self, burst: &[u8], size: usize) -> impl Future<Output = Result<()>> + Send;
}

impl Client for Connection {
    async fn exchange(&mut self, burst: &[u8], size: usize) -> Result<()> {
        let ((rx, tx), mut requests) = (self.split(), burst.chunks_exact(size));
        match requests.len() {
            1 => tx.send(burst).await?,
            _ => tx.send_batch(requests.clone()).await?,
        }
        while requests.len() > 0 {
            let batch = rx.next_batch(requests.len()).await?.context("the server ended early")?;
            let is_right = batch.iter().zip(&mut requests).all(|(echo, request)| echo == *request);
            ensure!(is_right, "an echo was wrong");
        }
        Ok(())
    }
}

struct SocketClient<S>(S, Vec<u8>);

impl<S: AsyncRead + AsyncWrite + Send + Unpin + 'static> Client for SocketClient<S> {
    async fn exchange(&mut self, burst: &[u8], _: usize) -> Result<()> {
        let Self(socket, echoes) = self;
        // With room to spare, Tokio knows that a read has emptied the socket.
        echoes.clear();
        echoes.reserve(burst.len() + 1);
        socket.write_all(burst).await?;
        while echoes.len() < burst.len() {
            ensure!(socket.read_buf(echoes).await? > 0, "the server ended early");
        }
        ensure!(echoes == burst, "an echo was wrong");
        Ok(())
    }
}

pub(crate) async fn run(job: &Job, role: Role, address: &str, clients: u32) -> Result<Outcome> {
    allow_all_descriptors()?;
    if role == Role::Client {
        return load(job, clients, async || Ok(Connection::connect(address).await?)).await;
    }
    let listener = Listener::bind(address).await?;
    announce(listener.local_addr());
    let mut rx = listener.into_recv_queue();
    let peers = rx.peers().context("the queue has no peers")?;
    tokio::spawn(async move {
        for _ in 0..clients {
            peers.next_event().await;
        }
        peers.stop_accepting();
    });
    while let Some(batch) = rx.next_batch(256).await? {
        batch.reply_with(|request, reply| reply.extend_from_slice(&request))?;
    }
    Ok(Outcome::default())
}

pub(crate) async fn run_unix(
    job: &Job,
    role: Role,
    address: &str,
    clients: u32,
) -> Result<Outcome> {
    allow_all_descriptors()?;
    let name = SocketAddr::from_abstract_name(address)?;
    if role == Role::Client {
        let connect = async || {
            let socket = std::os::unix::net::UnixStream::connect_addr(&name)?;
            socket.set_nonblocking(true)?;
            Ok(SocketClient(UnixStream::from_std(socket)?, Vec::new()))
        };
        return load(job, clients, connect).await;
    }
    let listener = UnixListener::bind(format!("\0{address}"))?;
    announce(address);
    serve(clients, async || Ok(listener.accept().await?.0)).await
}

pub(crate) async fn run_tcp(job: &Job, role: Role, address: &str, clients: u32) -> Result<Outcome> {
    allow_all_descriptors()?;
    let prompt = |socket: TcpStream| socket.set_nodelay(true).map(|()| socket);
    if role == Role::Client {
        let connect =
            async || Ok(SocketClient(prompt(TcpStream::connect(address).await?)?, Vec::new()));
        return load(job, clients, connect).await;
    }
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    announce(listener.local_addr()?);
    serve(clients, async || Ok(prompt(listener.accept().await?.0)?)).await
}

/// Answers all of one read with one write.
async fn serve<S, F>(clients: u32, accept: impl Fn() -> F) -> Result<Outcome>
where
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    F: Future<Output = Result<S>>,
{
    let mut tasks = JoinSet::new();
    for _ in 0..clients {
        let (mut socket, mut bytes) = (accept().await?, Vec::with_capacity(BUFFER));
        tasks.spawn(async move {
            while socket.read_buf(&mut bytes).await? > 0 {
                socket.write_all(&bytes).await?;
                bytes.clear();
            }
            Ok(())
        });
    }
    tasks.join_all().await.into_iter().collect::<Result<()>>().map(|()| Outcome::default())
}

async fn load<C: Client, F>(job: &Job, count: u32, connect: impl Fn() -> F) -> Result<Outcome>
where
    F: Future<Output = Result<C>>,
{
    let mut clients = Vec::new();
    for _ in 0..count {
        clients.push(connect().await?);
    }
    let round = u64::from(count) * job.send_batch as u64;
    let clients = play(job, clients, job.warm_up().div_ceil(round)).await?;
    let (start, bursts) = (Instant::now(), job.count.div_ceil(round));
    let _clients = play(job, clients, bursts).await?;
    Ok(Outcome {
        messages: bursts * round,
        seconds: start.elapsed().as_secs_f64(),
        ..Outcome::default()
    })
}

/// Runs each client in a task, and gives them back.
async fn play<C: Client>(job: &Job, clients: Vec<C>, bursts: u64) -> Result<Vec<C>> {
    let burst: std::sync::Arc<[u8]> =
        (0..job.send_batch * job.size).map(|at| (at % 251) as u8).collect();
    let (size, mut tasks) = (job.size, JoinSet::new());
    for mut client in clients {
        let burst = burst.clone();
        tasks.spawn(async move {
            for _ in 0..bursts {
                client.exchange(&burst, size).await?;
            }
            Ok(client)
        });
    }
    tasks.join_all().await.into_iter().collect()
}
