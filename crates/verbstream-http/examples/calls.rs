//! Calls a second of tonic and of axum over shared memory, beside the same services on a Unix socket.
//!
//!     cargo run --release --all-features --example calls [SECONDS]
//!
//! The servers have one thread and the clients another. Each figure is the median of three runs of
//! SECONDS (1), and the two transports take turns.

use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::routing::get;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::Connect;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{UnixListener, UnixStream};
use tokio::runtime::Builder;
use tokio::task::{JoinSet, LocalSet};
use tonic::codegen::tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::{Channel, Endpoint, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tonic_health::server::health_reporter;
use verbstream::Listener;
use verbstream_http::{Connector, axum_listener, tonic_channel, tonic_incoming};

const RUNS: usize = 3;
const CALLERS: [usize; 2] = [1, 64];

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> Result {
    let seconds = std::env::args().nth(1).map_or(Ok(1.0), |text| text.parse());
    let time = seconds.ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let time = time.ok_or("usage: calls [SECONDS]")?;
    let names = ["tonic", "axum"].map(|name| format!("calls-{name}-{}", std::process::id()));
    let servers = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    servers.block_on(start_servers(&names))?;
    let clients = Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&clients, run_clients(&names, time))
}

/// In the abstract namespace, so that no file is left.
fn unix(name: &str) -> String {
    format!("\0{name}")
}

async fn start_servers([tonic, axum]: &[String; 2]) -> Result {
    let grpc = || Server::builder().add_service(health_reporter().1);
    let listener = Listener::bind(format!("shm://{tonic}")).await?;
    tokio::spawn(grpc().serve_with_incoming(tonic_incoming(listener)));
    let listener = UnixListener::bind(unix(tonic))?;
    tokio::spawn(grpc().serve_with_incoming(UnixListenerStream::new(listener)));

    let app = Router::new().route("/", get("hello"));
    let listener = Listener::bind(format!("shm://{axum}")).await?;
    tokio::spawn(axum::serve(axum_listener(listener), app.clone()).into_future());
    tokio::spawn(axum::serve(UnixListener::bind(unix(axum))?, app).into_future());
    Ok(())
}

async fn run_clients([tonic, axum]: &[String; 2], time: Duration) -> Result {
    let unix_connector = |name: &str| {
        let path = unix(name);
        tower::service_fn(move |_| {
            let connecting = UnixStream::connect(path.clone());
            Box::pin(async { connecting.await.map(TokioIo::new) })
        })
    };
    println!(
        "| Service | Callers | Calls a second | On a Unix socket | Ratio |\n|---|---|---|---|---|"
    );
    let ours = tonic_channel(format!("shm://{tonic}"))?;
    let theirs = Endpoint::from_static("http://localhost")
        .connect_with_connector_lazy(unix_connector(tonic));
    compare("tonic", time, ours, theirs).await?;

    let builder = Client::builder(TokioExecutor::new());
    let ours = builder.build(Connector::new(format!("shm://{axum}"))?);
    compare("axum, HTTP/1.1", time, ours, builder.build(unix_connector(axum))).await
}

trait Caller: Clone + 'static {
    async fn call(&self) -> Result;
}

impl Caller for Channel {
    async fn call(&self) -> Result {
        HealthClient::new(self.clone()).check(HealthCheckRequest::default()).await?;
        Ok(())
    }
}

impl<C: Connect + Clone + Send + Sync + 'static> Caller for Client<C, Body> {
    async fn call(&self) -> Result {
        let response = self.get(http::Uri::from_static("http://localhost/")).await?;
        let is_right = to_bytes(Body::new(response), 64).await? == "hello";
        Ok(is_right.then_some(()).ok_or("the answer was wrong")?)
    }
}

async fn compare(service: &str, time: Duration, ours: impl Caller, theirs: impl Caller) -> Result {
    for callers in CALLERS {
        let mut runs = Vec::new();
        // The first run makes the connections, and is not kept.
        for time in [time / 10].into_iter().chain([time; RUNS]) {
            runs.push([rate(&ours, callers, time).await?, rate(&theirs, callers, time).await?]);
        }
        let [ours, theirs] = [0, 1].map(|side| {
            let mut rates: Vec<f64> = runs[1..].iter().map(|run| run[side]).collect();
            rates.sort_by(f64::total_cmp);
            rates[RUNS / 2]
        });
        println!("| {service} | {callers} | {ours:.0} | {theirs:.0} | {:.2} |", ours / theirs);
    }
    Ok(())
}

async fn rate(client: &impl Caller, callers: usize, time: Duration) -> Result<f64> {
    let (start, mut tasks) = (Instant::now(), JoinSet::new());
    for client in std::iter::repeat_n(client.clone(), callers) {
        tasks.spawn_local(async move {
            let mut calls = 0;
            while calls == 0 || start.elapsed() < time {
                client.call().await?;
                calls += 1;
            }
            Ok(calls)
        });
    }
    let calls = tasks.join_all().await.into_iter().sum::<Result<u32>>()?;
    Ok(f64::from(calls) / start.elapsed().as_secs_f64())
}
