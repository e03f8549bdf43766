//! A peer in a process of its own, which stops itself at an exact point.
#![allow(unsafe_code)]

use std::env;
use std::pin::pin;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use verbstream::{ErrorKind, Wait};
use verbstream_tests::*;

use crate::ends::{Kind, PORT};
use crate::shim;

const ROLE: &str = "LAB_FAULTS_ROLE";
/// The peers that a fan-in queue takes by default.
pub(crate) const CROWD: u64 = 256;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Role {
    /// Stops with the listener's reply in hand, before it confirms.
    Connecting,
    /// Stops once it listens, and again with a request in hand, before it replies.
    Accepting,
    /// Stops once it is connected.
    Idle,
    /// Sends messages 0 to 2, and stops in message 3. Then it receives `overfill` and shuts down.
    Sending,
    /// Receives for ever, and never stops.
    Receiving,
    /// Stops before each attempt to connect. Once connected it stays so, and stops no more.
    Knocking,
    /// Stops, and then connects [`CROWD`] times. Each connection sends its number.
    Crowd,
}

pub(crate) fn role() -> Option<Role> {
    use Role::*;
    let name = env::var(ROLE).ok()?;
    [Connecting, Accepting, Idle, Sending, Receiving, Knocking, Crowd]
        .into_iter()
        .find(|role| format!("{role:?}") == name)
}

fn stop_here() {
    // SAFETY: it has no precondition. Unlike `kill`, it stops this thread before it returns.
    unsafe { libc::raise(libc::SIGSTOP) };
}

impl Role {
    pub(crate) async fn play(self, kind: Kind) {
        let config = narrow().wait(Wait::Sleep);
        match self {
            Self::Connecting => {
                shim::stop_in_handshake();
                let _ = kind.dial(&config, PORT).await;
            }
            Self::Accepting => {
                let mut server = kind.serve(&config, lab::server_ip(), PORT).await;
                shim::stop_in_handshake();
                stop_here();
                let _ = server.accept().await;
            }
            Self::Idle => {
                let _end = kind.dial(&config, PORT).await.unwrap();
                stop_here();
            }
            Self::Sending => {
                let End { mut rx, tx } = kind.dial(&config, PORT).await.unwrap();
                queue(&tx, 0..3).await;
                let message = patterned(3, 3 * MIB);
                let mut sending = pin!(tx.send(&message));
                assert!(poll_once(&mut sending).await.is_none());
                stop_here();
                sending.await.unwrap();
                expect_numbers(&mut rx, 0..overfill().len() as u64).await;
                tx.shutdown().await.unwrap();
            }
            Self::Receiving => {
                let mut end = kind.dial(&config.queue_depth(64), PORT).await.unwrap();
                while end.rx.next_batch(64).await.unwrap().is_some() {}
            }
            Self::Crowd => {
                stop_here();
                let config = config
                    .queue_depth(2)
                    .send_window(64 * KIB)
                    .link_timeout(Duration::from_secs(600));
                let mut ends = Vec::new();
                for n in 0..CROWD {
                    let end = kind.dial(&config, PORT).await.unwrap();
                    end.tx.send(&numbered(n)).await.unwrap();
                    ends.push(end);
                }
                std::future::pending().await
            }
            Self::Knocking => loop {
                stop_here();
                match kind.dial(&config, PORT).await {
                    Ok(_end) => std::future::pending().await,
                    Err(error) => assert_error(&error, ErrorKind::ConnectionRefused, &[]),
                }
            },
        }
    }
}

/// Killed when this is dropped.
pub(crate) struct Child(std::process::Child);

impl Child {
    /// Runs this test's program again, in `role`.
    pub(crate) fn start(role: Role) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(env::args().skip(1)).env(ROLE, format!("{role:?}")).stdout(Stdio::null());
        Self(command.spawn().unwrap())
    }

    /// Waits until it has stopped itself.
    pub(crate) async fn stopped(&self) {
        let pid = Some(Pid::from_child(&self.0));
        let wait = tokio::task::spawn_blocking(move || waitpid(pid, WaitOptions::UNTRACED));
        let (_, status) = wait.await.unwrap().unwrap().unwrap();
        assert!(status.stopped(), "the child has ended: {status:?}");
    }

    pub(crate) fn resume(&self) {
        kill_process(Pid::from_child(&self.0), Signal::CONT).unwrap();
    }

    pub(crate) fn kill(self) {}

    /// Kills it, and goes on while it dies.
    pub(crate) fn kill_soon(&self) {
        kill_process(Pid::from_child(&self.0), Signal::KILL).unwrap();
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // If it has been waited for already, its id may be another's.
        if let Ok(None) = self.0.try_wait() {
            let _ = self.0.kill().and_then(|()| self.0.wait());
        }
    }
}
