//! An axum service and its client.
//!
//!     cargo run --features axum --example axum [ADDRESS]
//!
//! The address is `shm://axum`, or one such as `rdma://192.0.2.1:7471`.

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::{ConnectInfo, Path};
use axum::routing::get;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use verbstream::{Listener, PeerInfo};
use verbstream_http::{Connector, axum_listener};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let listener = Listener::bind(std::env::args().nth(1).unwrap_or("shm://axum".into())).await?;
    let addr = listener.local_addr();
    let app = Router::new().route("/{name}", get(greet));
    let app = app.into_make_service_with_connect_info::<PeerInfo>();
    // The server's changed line.
    tokio::spawn(axum::serve(axum_listener(listener), app).into_future());

    // The client's changed line.
    let client = Client::builder(TokioExecutor::new()).build::<_, Body>(Connector::new(addr)?);
    let response = client.get("http://greeter/Ada".parse()?).await?;
    let (status, body) = (response.status(), to_bytes(Body::new(response), 1024).await?);
    println!("{status}: {}", String::from_utf8_lossy(&body));
    Ok(())
}

async fn greet(Path(name): Path<String>, ConnectInfo(peer): ConnectInfo<PeerInfo>) -> String {
    format!("hello, {name}, over {}", peer.transport())
}
