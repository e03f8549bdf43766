//! Servers that come and go, and the examples, which `cargo test` builds unless it is given a `--test`.

use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes, to_bytes};
use axum::extract::ConnectInfo;
use axum::routing::post;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::process::Command;
use tokio::runtime::{Builder, Runtime};
use tonic::service::InterceptorLayer;
use tonic::transport::Server;
use tonic::{Code, Request, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use verbstream::{ErrorKind, Listener, PeerInfo, RecvQueue};
use verbstream_http::{Connector, axum_listener, tonic_channel, tonic_incoming};

fn shm(name: &str) -> String {
    format!("shm://http-{name}-{}", std::process::id())
}

fn is_this_process(peer: &PeerInfo) -> bool {
    peer.cred().and_then(|cred| cred.pid()) == Some(std::process::id())
}

fn runtime() -> Runtime {
    Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

fn within_deadline<T>(runtime: &Runtime, work: impl Future<Output = T>) -> T {
    runtime
        .block_on(async { tokio::time::timeout(Duration::from_secs(60), work).await })
        .expect("it hangs")
}

/// Dropping the runtime ends the server and its connections, as the end of its process would.
fn start<F: Future<Output: Send> + Send + 'static>(
    addr: &str,
    serve: fn(Listener) -> F,
) -> Runtime {
    let runtime = runtime();
    runtime.block_on(async { drop(tokio::spawn(serve(Listener::bind(addr).await.unwrap()))) });
    runtime
}

async fn serve_tonic(listener: Listener) {
    let admit = |request: Request<()>| match request.extensions().get().is_some_and(is_this_process)
    {
        true => Ok(request),
        false => Err(Status::permission_denied("a stranger")),
    };
    let mut server = Server::builder().layer(InterceptorLayer::new(admit));
    let router = server.add_service(tonic_health::server::health_reporter().1);
    router.serve_with_incoming(tonic_incoming(listener)).await.unwrap();
}

async fn serve_axum(listener: Listener) {
    let echo = async |ConnectInfo(peer): ConnectInfo<PeerInfo>, body: Bytes| {
        assert!(is_this_process(&peer));
        body
    };
    let app =
        Router::new().route("/", post(echo)).into_make_service_with_connect_info::<PeerInfo>();
    axum::serve(axum_listener(listener), app).await.unwrap();
}

#[test]
fn a_tonic_client_is_known_to_the_server_and_reconnects() {
    // On one thread hyper's tasks have all seen a connection end before the next call starts.
    let (addr, clients) =
        (shm("tonic"), Builder::new_current_thread().enable_all().build().unwrap());
    let mut client = HealthClient::new(clients.block_on(async { tonic_channel(&addr).unwrap() }));
    let mut call = || {
        let outcome = within_deadline(&clients, client.check(HealthCheckRequest::default()));
        outcome.map(drop).map_err(|status| status.code())
    };
    assert_eq!(call(), Err(Code::Unavailable));
    for _ in 0..3 {
        let server = start(&addr, serve_tonic);
        assert_eq!(call(), Ok(()));
        drop(server);
        // This call may still find the old connection. The next finds no server.
        assert!(call().is_err());
        assert_eq!(call(), Err(Code::Unavailable));
    }
}

#[test]
fn an_axum_client_is_known_to_the_server_and_reconnects() {
    let (addr, clients) = (shm("axum"), runtime());
    let client = Client::builder(TokioExecutor::new()).build(Connector::new(&addr).unwrap());
    // More than a window.
    let sent = Bytes::from("0123456".repeat(200_000));
    let call = || {
        let request = http::Request::post("http://localhost/").body(Body::from(sent.clone()));
        within_deadline(&clients, async {
            let response = client.request(request.unwrap()).await?;
            assert!(response.extensions().get().is_some_and(is_this_process));
            assert!(to_bytes(Body::new(response), usize::MAX).await.unwrap() == sent);
            Ok::<_, hyper_util::client::legacy::Error>(())
        })
    };
    assert!(call().unwrap_err().is_connect());
    for _ in 0..3 {
        let server = start(&addr, serve_axum);
        call().unwrap();
        drop(server);
        assert!(call().is_err());
    }
}

#[test]
fn a_malformed_address_is_refused_at_once() {
    assert_eq!(Connector::new("localhost").unwrap_err().kind(), ErrorKind::InvalidAddress);
    assert_eq!(tonic_channel("localhost").unwrap_err().kind(), ErrorKind::InvalidAddress);
}

/// This workspace is the one that builds verbstream without its default features.
#[test]
fn a_capture_names_the_feature_that_it_needs() {
    let error = within_deadline(&runtime(), RecvQueue::bind("pcap://run.pcap")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("`pcap` feature"), "{error}");
}

fn output(example: &str, argument: &str) -> String {
    let deps = std::env::current_exe().unwrap().with_file_name("");
    let mut command = Command::new(deps.with_file_name("examples").join(example));
    let output = within_deadline(&runtime(), async {
        command.arg(argument).kill_on_drop(true).output().await
    });
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_examples_greet_their_clients() {
    assert_eq!(output("axum", &shm("greeter")), "200 OK: hello, Ada, over shm\n");
    assert_eq!(output("tonic", &shm("doctor")), "asked about orders over shm\norders: Serving\n");
}

#[test]
fn the_measurement_has_a_row_for_each_service_and_load() {
    let table = output("calls", "0.01");
    let rows =
        table.lines().skip(2).map(|line| Vec::from_iter(line.split(" | ").take(2)).join(" "));
    assert!(
        rows.eq(["| tonic 1", "| tonic 64", "| axum, HTTP/1.1 1", "| axum, HTTP/1.1 64"]),
        "{table}"
    );
}
