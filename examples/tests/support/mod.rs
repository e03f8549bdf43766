//! Starting the examples. `cargo test` builds them unless it is given a `--test`.
#![allow(dead_code, reason = "each test program uses a part")]

use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

pub(crate) const DEADLINE: Duration = Duration::from_secs(120);

pub(crate) fn example(name: &str) -> Command {
    let deps = std::env::current_exe().unwrap().with_file_name("");
    let mut command = Command::new(deps.with_file_name("examples").join(name));
    command.kill_on_drop(true);
    command
}

/// What an example prints, given that it succeeds.
pub(crate) async fn output(name: &str, addr: &str) -> String {
    let output = example(name).arg(addr).output().await.unwrap();
    assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// An example that listens. Dropping this kills it.
pub(crate) struct Server {
    pub(crate) process: Child,
    pub(crate) addr: String,
    pub(crate) output: Lines<BufReader<ChildStdout>>,
}

impl Server {
    pub(crate) async fn start(name: &str, arguments: &[&str]) -> Self {
        Self::spawn(example(name).args(arguments)).await
    }

    pub(crate) async fn spawn(command: &mut Command) -> Self {
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(process.stdout.take().unwrap()).lines();
        let line = output.next_line().await.unwrap().expect("the server did not start");
        Self { process, addr: line.strip_prefix("listening on ").unwrap().into(), output }
    }

    /// Sends Ctrl-C, and returns once the server has taken it in.
    pub(crate) async fn interrupt(&mut self) {
        let pid = Pid::from_raw(self.process.id().unwrap().cast_signed()).unwrap();
        kill_process(pid, Signal::INT).unwrap();
        assert_eq!(self.output.next_line().await.unwrap().unwrap(), "stopping");
    }
}

/// Runs each function with an address of each transport, under the deadline.
macro_rules! on_each_transport {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            async fn run(addr: &str) {
                let test = super::$test(addr);
                tokio::time::timeout(crate::support::DEADLINE, test).await.expect("it hangs");
            }

            #[tokio::test]
            async fn shm() {
                run(&format!("shm://{}-{}", stringify!($test), std::process::id())).await;
            }

            #[tokio::test]
            #[ignore = "needs an RDMA device"]
            async fn rdma() {
                // The lab's rxe1, on any free port.
                run("rdma://192.0.2.2:0").await;
            }
        }
    )+};
}
pub(crate) use on_each_transport;
