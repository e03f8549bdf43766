//! Connecting to a host that does not answer, and to addresses that no device has.

use std::time::{Duration, Instant};

use futures::future::join_all;
use tokio::runtime::Builder;
use verbstream::{Config, ErrorKind};
use verbstream_tests::*;

use crate::ends::*;
use crate::isolation::configure;
use crate::network::{CUT, MEND, impair};

faults!(
    attempts_on_a_silent_host_end_in_time_and_keep_little: CurrentThread [connection, plain],
    an_abandoned_attempt_holds_up_no_shutdown: CurrentThread [connection, plain],
    loopback_can_be_reached_or_is_named_as_the_cause: CurrentThread [connection],
);

const LIMIT: Duration = Duration::from_millis(500);

/// A server with one peer, behind a cut link.
async fn silenced(kind: Kind) -> (Server, impl Sized) {
    let mut server = kind.serve(&narrow(), lab::server_ip(), 0).await;
    let ends = server.join().await;
    impair(CUT).await;
    (server, ends)
}

async fn time_out(kind: Kind, port: u16) {
    let config = narrow().handshake_timeout(LIMIT);
    let error = within(LIMIT, "connecting", kind.dial(&config, port)).await.unwrap_err();
    assert_error(&error, ErrorKind::TimedOut, &["handshake_timeout"]);
}

async fn attempts_on_a_silent_host_end_in_time_and_keep_little(kind: Kind) {
    let (mut server, _ends) = silenced(kind).await;
    let two_ends = locked_bytes();
    for _ in 0..4 {
        join_all((0..3).map(|_| time_out(kind, server.port))).await;
    }
    // One more may still be on its way out.
    assert!(locked_bytes() <= two_ends * 5 / 2, "{two_ends} grew to {}", locked_bytes());
    configure(MEND).await;
    soon("connecting", kind.dial(&narrow(), server.port)).await.unwrap();
    server.accept().await.unwrap();
}

/// Nor the exit of this process, which the harness waits for while the link is still cut.
async fn an_abandoned_attempt_holds_up_no_shutdown(kind: Kind) {
    let (server, _ends) = silenced(kind).await;
    let shutdown = tokio::task::spawn_blocking(move || {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(time_out(kind, server.port));
        let start = Instant::now();
        drop(runtime);
        start.elapsed()
    });
    assert!(shutdown.await.unwrap() < SLACK);
}

async fn loopback_can_be_reached_or_is_named_as_the_cause(_: Kind) {
    for host in ["127.0.0.1", "[::1]", "localhost"] {
        match Config::new().listen(format!("rdma://{host}:0")).await {
            Ok(listener) => {
                let client = soon("connecting", Config::new().connect(listener.local_addr())).await;
                let client = End::from(client.unwrap());
                queue(&client.tx, 0..1).await;
                expect_numbers(&mut End::from(listener.accept().await.unwrap()).rx, 0..1).await;
            }
            Err(error) => assert_error(&error, ErrorKind::NoDevice, &["loopback"]),
        }
    }
}
