//! An HTTP/2 service and its client, with hyper running over a byte stream unchanged.
//!
//!     cargo run --example http2 [ADDRESS]
//!
//! The address is `shm://http2`, or one such as `rdma://192.0.2.1:7471`.

use std::convert::Infallible;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response, client, server};
use hyper_util::rt::{TokioExecutor, TokioIo};
use verbstream::{Connection, Listener};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[tokio::main]
async fn main() -> Result<()> {
    let addr = std::env::args().nth(1).unwrap_or_else(|| "shm://http2".into());
    let listener = Listener::bind(addr).await?;
    let io = TokioIo::new(Connection::connect(listener.local_addr()).await?.into_io());
    tokio::spawn(serve(listener));

    let (mut sender, connection) = client::conn::http2::handshake(TokioExecutor::new(), io).await?;
    tokio::spawn(connection);
    for name in ["Ada", "Grace"] {
        let request = Request::get(format!("http://greeter/{name}")).body(Empty::<Bytes>::new())?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        println!("{:?} {}: {}", head.version, head.status, String::from_utf8_lossy(&body));
    }
    Ok(())
}

async fn serve(listener: Listener) -> Result<()> {
    let http2 = server::conn::http2::Builder::new(TokioExecutor::new());
    loop {
        let io = TokioIo::new(listener.accept().await?.into_io());
        tokio::spawn(http2.serve_connection(io, service_fn(greet)));
    }
}

async fn greet(
    request: Request<Incoming>,
) -> std::result::Result<Response<Full<Bytes>>, Infallible> {
    let name = request.uri().path().trim_start_matches('/');
    Ok(Response::new(format!("hello, {name}").into()))
}
