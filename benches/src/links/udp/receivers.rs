//! Receivers that check the length of each packet, and count it.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use tokio::net::UdpSocket;
use verbstream::{RecvQueue, UdpPath};
use verbstream_workloads::{Counters, Job, Outcome, Role, announce};

use super::progress;
use crate::links::options::LinkOptions;
use crate::links::verbstream::config;

/// What a default slot holds.
pub(super) const MAX_SIZE: usize = 9000;

/// The socket buffer of every receiver: 4 MiB, or as much of it as needs no privilege.
pub(crate) fn socket_buffer() -> Result<usize> {
    let limit = std::fs::read_to_string("/proc/sys/net/core/rmem_max")?;
    Ok(limit.trim().parse::<usize>()?.min(4 << 20))
}

#[derive(Clone, Copy)]
pub(crate) enum ReceiverKind {
    Verbstream,
    Tokio,
}

impl ReceiverKind {
    pub(super) async fn run(self, job: &Job, options: LinkOptions) -> Result<Outcome> {
        let (packets, job) = (Arc::new(AtomicU64::new(0)), *job);
        let counter = PacketCounter { size: job.size, seen: 0, shown: packets.clone() };
        let (port, watcher, mut receiving) = match self {
            Self::Verbstream => {
                let config = config(Role::Server, options).socket_buffer(socket_buffer()?);
                let rx = config.udp_path(UdpPath::Kernel).bind("udp://127.0.0.1:0").await?;
                let port = rx.local_addr().and_then(|addr| addr.port()).context("no port")?;
                (port, Some(rx.watcher()), tokio::spawn(batches(rx, job.receive_batch, counter)))
            }
            Self::Tokio => {
                let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await?;
                rustix::net::sockopt::set_socket_recv_buffer_size(&socket, socket_buffer()?)?;
                (socket.local_addr()?.port(), None, tokio::spawn(one_by_one(socket, counter)))
            }
        };
        let answering = progress::answer(port, packets.clone())?;
        announce(format_args!("udp://127.0.0.1:{port}"));
        tokio::select! {
            failed = &mut receiving => match failed?? {},
            answered = answering => answered??,
        }
        let counters = watcher.map(|watcher| watcher.stats()).map(|stats| Counters {
            batches: stats.batches,
            polls: stats.polls,
            arms: stats.arms,
            sleeps: stats.sleeps,
            spins: stats.spins,
            ..Counters::default()
        });
        let messages = packets.load(Ordering::Relaxed);
        Ok(Outcome { messages, counters: counters.unwrap_or_default(), ..Outcome::default() })
    }
}

struct PacketCounter {
    size: usize,
    seen: u64,
    shown: Arc<AtomicU64>,
}

impl PacketCounter {
    #[inline]
    fn count(&mut self, packet: &[u8]) -> Result<()> {
        ensure!(packet.len() == self.size, "a packet has {} bytes", packet.len());
        self.seen += 1;
        // Relaxed: the count publishes nothing else.
        self.shown.store(self.seen, Ordering::Relaxed);
        Ok(())
    }
}

async fn batches(mut rx: RecvQueue, n: usize, mut counter: PacketCounter) -> Result<Infallible> {
    loop {
        for packet in &rx.next_batch(n).await?.context("the queue ended")? {
            counter.count(&packet)?;
        }
    }
}

async fn one_by_one(socket: UdpSocket, mut counter: PacketCounter) -> Result<Infallible> {
    let mut buffer = vec![0; MAX_SIZE];
    loop {
        let len = socket.recv(&mut buffer).await?;
        counter.count(&buffer[..len])?;
    }
}
