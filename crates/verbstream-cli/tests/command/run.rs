//! Starting the command and reading what it says.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{self, Child, ChildStderr, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use rustix::process::{Pid, Signal, kill_process};

pub(crate) const PROGRAM: &str = env!("CARGO_BIN_EXE_verbstream");

pub(crate) fn shm() -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    format!("shm://cli-{}-{}", process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
}

/// The command, under a deadline. `prefix` is a program that runs it, with its arguments.
pub(crate) fn under(prefix: &[&str], arguments: &str) -> Running {
    let mut command = Command::new("timeout");
    command
        .args(["--foreground", "-s", "KILL", "60"])
        .args(prefix)
        .arg(PROGRAM)
        .args(arguments.split(' '));
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    Running { stderr: BufReader::new(child.stderr.take().unwrap()), child }
}

pub(crate) fn start(arguments: &str) -> Running {
    under(&[], arguments)
}

pub(crate) fn run(arguments: &str) -> Finished {
    start(arguments).finish()
}

pub(crate) struct Running {
    pub(crate) child: Child,
    stderr: BufReader<ChildStderr>,
}

#[derive(Debug)]
pub(crate) struct Finished {
    pub(crate) status: Option<i32>,
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: String,
}

impl Running {
    /// Waits until it listens, and gives the address.
    pub(crate) fn address(&mut self) -> String {
        let mut line = String::new();
        // On auto:// it may first say which transports it lacks.
        while self.stderr.read_line(&mut line).unwrap() > 0 && line.contains("not offering") {
            line.clear();
        }
        line.trim().strip_prefix("listening on ").unwrap_or_else(|| panic!("{line}")).to_owned()
    }

    /// Gives it `input`, and then the end of its input.
    pub(crate) fn feed(mut self, input: impl Into<Vec<u8>>) -> Self {
        let (mut stdin, input) = (self.child.stdin.take().unwrap(), input.into());
        thread::spawn(move || stdin.write_all(&input));
        self
    }

    pub(crate) fn interrupt(&self) {
        self.signal(Signal::INT);
    }

    /// One that `timeout` passes on.
    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub(crate) fn finish(mut self) -> Finished {
        let (mut stdout, mut stderr) = (Vec::new(), String::new());
        if let Some(mut output) = self.child.stdout.take() {
            output.read_to_end(&mut stdout).unwrap();
        }
        self.stderr.read_to_string(&mut stderr).unwrap();
        Finished { status: self.child.wait().unwrap().code(), stdout, stderr }
    }
}

impl Finished {
    #[track_caller]
    pub(crate) fn assert(&self, status: i32, mention: &str) -> &Self {
        assert!(
            self.status == Some(status) && self.stderr.contains(mention),
            "{:?}: {}",
            self.status,
            self.stderr
        );
        self
    }

    pub(crate) fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.stdout).unwrap()
    }
}
