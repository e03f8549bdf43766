//! How the sender learns what a receiver has taken: it writes a byte to a Unix socket, and reads
//! back a line with the packets and the nanoseconds of CPU time so far.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};
use tokio::task::JoinHandle;

fn address(port: u16) -> Result<SocketAddr> {
    Ok(SocketAddr::from_abstract_name(format!("verbstream-bench-udp-{port}"))?)
}

/// Answers for the receiver at `port` on another thread, until the sender hangs up.
pub(super) fn answer(port: u16, packets: Arc<AtomicU64>) -> Result<JoinHandle<Result<()>>> {
    let listener = UnixListener::bind_addr(&address(port)?)?;
    Ok(tokio::task::spawn_blocking(move || {
        let (mut stream, _) = listener.accept()?;
        while stream.read(&mut [0])? > 0 {
            let cpu = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime))?.as_nanos();
            // Relaxed: the count publishes nothing else.
            stream.write_all(format!("{} {cpu}\n", packets.load(Ordering::Relaxed)).as_bytes())?;
        }
        Ok(())
    }))
}

#[derive(Clone, Copy)]
pub(super) struct Progress {
    pub(super) packets: u64,
    pub(super) cpu: Duration,
}

pub(super) struct ProgressClient(BufReader<UnixStream>);

impl ProgressClient {
    pub(super) fn connect(port: u16) -> Result<Self> {
        Ok(Self(BufReader::new(UnixStream::connect_addr(&address(port)?)?)))
    }

    pub(super) fn ask(&mut self) -> Result<Progress> {
        self.0.get_mut().write_all(b"?")?;
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        let (packets, cpu) = line.trim().split_once(' ').context("the receiver has gone")?;
        Ok(Progress { packets: packets.parse()?, cpu: Duration::from_nanos(cpu.parse()?) })
    }
}
