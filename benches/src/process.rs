//! Runs a server and a client: pinned, with a deadline, and never left behind.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tempfile::NamedTempFile;

use crate::machine::{Cores, children_cpu_time};

/// How often a server is asked whether it listens. Nothing is being timed then.
const READY_POLL: Duration = Duration::from_millis(10);

/// Finds `program` as a shell would.
pub(crate) fn find(program: &Path) -> Option<PathBuf> {
    if program.components().count() > 1 {
        return program.is_file().then(|| program.into());
    }
    let path = std::env::var_os("PATH")?;
    std::env::split_paths(&path).map(|folder| folder.join(program)).find(|file| file.is_file())
}

/// A TCP port for a peer's own handshake.
pub(crate) fn free_port() -> Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

/// How to tell that a server listens.
#[derive(Clone, Copy)]
pub(crate) enum Ready {
    /// It prints its address, which the client is given as `--address`.
    Announces,
    /// It has this TCP port open. Connecting to find out would use up its one connection.
    ListensOn(u16),
}

/// What a pair printed and used.
pub(crate) struct PairOutput {
    pub(crate) server: String,
    pub(crate) client: String,
    /// Of both processes, from start to exit.
    pub(crate) cpu: Duration,
    pub(crate) wall: Duration,
}

/// Runs a server and its client, each pinned to its cores, under one timeout.
pub(crate) struct PairRunner {
    pub(crate) cores: Cores,
    pub(crate) timeout: Duration,
}

impl PairRunner {
    pub(crate) fn run(
        &self,
        server: Command,
        ready: Ready,
        mut client: Command,
    ) -> Result<PairOutput> {
        let (start, cpu_before) = (Instant::now(), children_cpu_time());
        let deadline = start + self.timeout;
        let mut server = Process::spawn("server", server, &[self.cores.server])?;
        server.wait_until_ready(ready, &mut client, deadline)?;
        let mut client = Process::spawn("client", client, &self.cores.client)?;
        if let Err(error) = client.wait(deadline) {
            // The server often knows the cause, such as a message out of order.
            bail!("{error:#}; the server said: {}", server.last_words());
        }
        server.wait(deadline)?;
        let (wall, cpu) = (start.elapsed(), children_cpu_time() - cpu_before);
        Ok(PairOutput { server: server.output()?, client: client.output()?, cpu, wall })
    }
}

struct Process {
    name: &'static str,
    child: Child,
    /// A file, not a pipe: nobody has to wake up to drain it.
    output: NamedTempFile,
}

impl Process {
    fn spawn(name: &'static str, mut command: Command, cpus: &[usize]) -> Result<Self> {
        let output = NamedTempFile::new()?;
        // A backtrace would push the cause of a failure out of the last words.
        command.env("RUST_BACKTRACE", "0").stdin(Stdio::null());
        command.stdout(output.as_file().try_clone()?).stderr(output.as_file().try_clone()?);
        // A child inherits this thread's cores, so it is pinned from its first instruction.
        let (own, mut pinned) = (sched_getaffinity(None)?, CpuSet::new());
        cpus.iter().for_each(|&cpu| pinned.set(cpu));
        sched_setaffinity(None, &pinned)?;
        let process = command.spawn().map(|child| Self { name, child, output });
        sched_setaffinity(None, &own)?;
        process.with_context(|| format!("cannot start {}", command.get_program().display()))
    }

    fn wait_until_ready(
        &mut self,
        ready: Ready,
        client: &mut Command,
        deadline: Instant,
    ) -> Result<()> {
        loop {
            match ready {
                Ready::Announces => {
                    if let Some(address) = announced_address(&self.output()?) {
                        client.args(["--address", address]);
                        return Ok(());
                    }
                }
                Ready::ListensOn(port) => {
                    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
                    if tables.iter().flatten().any(|table| has_listener(table, port)) {
                        return Ok(());
                    }
                }
            }
            let waiting = self.child.try_wait()?.is_none() && Instant::now() < deadline;
            ensure!(waiting, "the server never listened: {}", self.last_words());
            std::thread::sleep(READY_POLL);
        }
    }

    /// Sleeps in one call, so that the harness stays off the cores while they are timed.
    fn wait(&mut self, deadline: Instant) -> Result<()> {
        let exit = pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty())?;
        let left = deadline.saturating_duration_since(Instant::now()).try_into()?;
        let exited = poll(&mut [PollFd::new(&exit, PollFlags::IN)], Some(&left))? > 0;
        ensure!(exited, "the {} ran past --timeout", self.name);
        let status = self.child.wait()?;
        ensure!(status.success(), "the {} ended with {status}: {}", self.name, self.last_words());
        Ok(())
    }

    fn output(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(self.output.path())?).into())
    }

    fn last_words(&self) -> String {
        let output = self.output().unwrap_or_default();
        let lines: Vec<_> = output.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        lines[lines.len().saturating_sub(4)..].join(" / ")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both do nothing if the child was already waited for.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn announced_address(output: &str) -> Option<&str> {
    let mut lines = output.split_inclusive('\n');
    lines.find_map(|line| line.strip_prefix(verbstream_workloads::READY)?.strip_suffix('\n'))
}

fn has_listener(table: &str, port: u16) -> bool {
    const LISTENING: &str = "0A";
    let port = format!(":{port:04X}");
    table.lines().any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        matches!(fields[..], [_, local, _, LISTENING, ..] if local.ends_with(&port))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_an_announcement_is_not_an_address() {
        assert_eq!(announced_address("ready shm://be"), None);
        assert_eq!(announced_address("a warning\nready shm://bench\n"), Some("shm://bench"));
    }

    #[test]
    fn only_a_listening_socket_counts() {
        let table = "  sl  local_address rem_address   st tx_queue\n\
                     0: 00000000:3419 00000000:0000 0A 00000000:00000000\n\
                     1: 0100007F:341A 0100007F:3419 06 00000000:00000000\n";
        assert!(has_listener(table, 0x3419));
        assert!(!has_listener(table, 0x341A));
    }
}
