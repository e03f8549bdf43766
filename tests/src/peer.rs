//! A peer in a process of its own. `bin/peer.rs` is the other side.

use std::process::Stdio;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use verbstream::Addr;

use crate::{Transport, lab};

/// A child process, killed when this is dropped.
#[derive(Debug)]
pub struct Peer {
    child: Child,
    /// `ok` once its messages were flushed, or else `KIND: TEXT` of its error.
    pub report: String,
}

impl Peer {
    /// A command that connects to `addr`. `program` is `env!("CARGO_BIN_EXE_peer")`.
    pub fn command(program: &str, transport: Transport, addr: &Addr) -> Command {
        let mut command = Command::new(program);
        command.arg(addr.to_string());
        if transport == Transport::Rdma {
            command.arg(format!("from={}", lab::client_ip()));
        } else if transport == Transport::Tls {
            command.arg(format!(
                "trust={}",
                String::from_iter(
                    crate::tls::AUTHORITY.certificate().iter().map(|byte| format!("{byte},"))
                )
            ));
        }
        command
    }

    /// Starts the process and waits for its report.
    pub async fn start(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut child = command.spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let report = lines.next_line().await.unwrap().expect("the peer exited without a report");
        Self { child, report }
    }

    /// Sends `SIGKILL`, and waits until the process is gone.
    pub async fn kill(mut self) {
        self.child.kill().await.unwrap();
    }

    /// Sends `SIGSTOP`, and waits until the process has stopped.
    pub fn stop(&self) {
        kill_process(self.pid(), Signal::STOP).unwrap();
        waitpid(Some(self.pid()), WaitOptions::UNTRACED).unwrap();
    }

    /// Sends `SIGCONT`.
    pub fn resume(&self) {
        kill_process(self.pid(), Signal::CONT).unwrap();
    }

    /// Has the process await `shutdown` and exit, and waits for that.
    pub async fn finish(mut self) {
        drop(self.child.stdin.take());
        assert!(self.child.wait().await.unwrap().success());
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().unwrap() as i32).unwrap()
    }
}
