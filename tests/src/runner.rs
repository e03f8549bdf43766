//! Runs a test on a runtime of its own, under a deadline.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{panic, thread};

use futures::future::BoxFuture;
use tokio::runtime::Builder;

/// Only a hang gets this far: the slowest test takes a few seconds under emulation.
const DEADLINE: Duration = Duration::from_secs(45);

/// One of Tokio's two runtimes.
#[derive(Clone, Copy, Debug)]
pub enum Flavor {
    /// Everything runs on one thread.
    CurrentThread,
    /// Two workers.
    MultiThread,
}

/// Runs `test` as a spawned task, and fails if it or the runtime's shutdown hangs.
///
/// Another thread keeps the deadline. A Tokio timeout would miss a blocked thread, and its last
/// poll would cover for a lost wake-up.
pub fn run(flavor: Flavor, test: impl Future<Output = ()> + Send + 'static) {
    run_boxed(flavor, Box::pin(test));
}

/// Not generic, so the code that spawns the thread and the task is compiled once for all tests.
fn run_boxed(flavor: Flavor, test: BoxFuture<'static, ()>) {
    let (running, finished) = mpsc::channel::<()>();
    let runner = thread::spawn(move || {
        let _running = running;
        let runtime = match flavor {
            Flavor::CurrentThread => Builder::new_current_thread().enable_all().build(),
            Flavor::MultiThread => {
                Builder::new_multi_thread().worker_threads(2).enable_all().build()
            }
        };
        runtime.unwrap().block_on(async { tokio::spawn(test).await })
    });
    if finished.recv_timeout(DEADLINE) == Err(RecvTimeoutError::Timeout) {
        panic!("the test still hangs after {DEADLINE:?}");
    }
    if let Err(failure) = runner.join().unwrap() {
        panic::resume_unwind(failure.into_panic());
    }
}

/// Makes a test of each named `async fn(Transport)` for every transport and runtime. A list that
/// starts with `one_thread:` is of tests that no driver may run ahead of, and one that starts
/// with `pooled:` of tests that need a loan pool, which the lab has only under a card's profile.
#[macro_export]
macro_rules! conformance {
    (pooled: $($test:ident),+ $(,)?) => {$(
        mod $test {
            $crate::case!($test, shm_current_thread, Shm, CurrentThread);
            $crate::case!($test, shm_multi_thread, Shm, MultiThread);
            $crate::case!($test, tcp_current_thread, Tcp, CurrentThread);
            $crate::case!($test, tcp_multi_thread, Tcp, MultiThread);
            $crate::case!($test, tls_multi_thread, Tls, MultiThread);

            #[test]
            #[ignore = "needs a RoCE device"]
            fn rdma_multi_thread() {
                $crate::run($crate::Flavor::MultiThread, super::$test($crate::Transport::Rdma));
            }
        }
    )+};
    (one_thread: $($test:ident),+ $(,)?) => {$(
        mod $test {
            $crate::case!($test, shm_current_thread, Shm, CurrentThread);
            $crate::case!($test, tcp_current_thread, Tcp, CurrentThread);
            $crate::case!($test, tls_current_thread, Tls, CurrentThread);
            $crate::case!($test, rdma_current_thread, Rdma, CurrentThread);
        }
    )+};
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            $crate::case!($test, shm_current_thread, Shm, CurrentThread);
            $crate::case!($test, shm_multi_thread, Shm, MultiThread);
            $crate::case!($test, tcp_current_thread, Tcp, CurrentThread);
            $crate::case!($test, tcp_multi_thread, Tcp, MultiThread);
            $crate::case!($test, tls_multi_thread, Tls, MultiThread);
            $crate::case!($test, rdma_current_thread, Rdma, CurrentThread);
            $crate::case!($test, rdma_multi_thread, Rdma, MultiThread);
        }
    )+};
}

/// One cell of the table that [`conformance!`] makes.
#[macro_export]
macro_rules! case {
    ($test:ident, $name:ident, Rdma, $flavor:ident) => {
        #[test]
        #[ignore = "needs an RDMA device"]
        fn $name() {
            $crate::run($crate::Flavor::$flavor, super::$test($crate::Transport::Rdma));
        }
    };
    ($test:ident, $name:ident, $transport:ident, $flavor:ident) => {
        #[test]
        fn $name() {
            $crate::run($crate::Flavor::$flavor, super::$test($crate::Transport::$transport));
        }
    };
}

/// Makes a device test of each named `async fn()`, on each runtime. A list that starts with
/// `roce:` or `iwarp:` runs only on that kind of device.
#[macro_export]
macro_rules! lab_tests {
    (roce: $($test:ident),+ $(,)?) => {
        $crate::lab_tests!(@ "needs a RoCE device", $($test),+);
    };
    (iwarp: $($test:ident),+ $(,)?) => {
        $crate::lab_tests!(@ "needs an iWARP device", $($test),+);
    };
    ($($test:ident),+ $(,)?) => {
        $crate::lab_tests!(@ "needs an RDMA device", $($test),+);
    };
    (@ $reason:literal, $($test:ident),+) => {$(
        mod $test {
            use $crate::{Flavor, run};

            #[test]
            #[ignore = $reason]
            fn current_thread() {
                run(Flavor::CurrentThread, super::$test());
            }

            #[test]
            #[ignore = $reason]
            fn multi_thread() {
                run(Flavor::MultiThread, super::$test());
            }
        }
    )+};
}
