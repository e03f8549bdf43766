//! A gRPC service and its client. The service is the standard health check, which needs no protoc.
//!
//!     cargo run --features tonic --example tonic [ADDRESS]
//!
//! The address is `shm://tonic`, or one such as `rdma://192.0.2.1:7471`.

use tonic::codegen::BoxStream;
use tonic::transport::Server;
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};
use verbstream::{Listener, PeerInfo};
use verbstream_http::{tonic_channel, tonic_incoming};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let listener = Listener::bind(std::env::args().nth(1).unwrap_or("shm://tonic".into())).await?;
    let addr = listener.local_addr();
    let server = Server::builder().add_service(HealthServer::new(Doctor));
    // The server's changed line.
    tokio::spawn(server.serve_with_incoming(tonic_incoming(listener)));

    // The client's changed line.
    let mut client = HealthClient::new(tonic_channel(addr)?);
    let response = client.check(HealthCheckRequest { service: "orders".into() }).await?;
    println!("orders: {:?}", response.get_ref().status());
    Ok(())
}

struct Doctor;

#[tonic::async_trait]
impl Health for Doctor {
    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        let peer = request.extensions().get::<PeerInfo>();
        let peer = peer.ok_or_else(|| Status::unauthenticated("the client is unknown"))?;
        println!("asked about {} over {}", request.get_ref().service, peer.transport());
        Ok(Response::new(HealthCheckResponse { status: ServingStatus::Serving.into() }))
    }

    type WatchStream = BoxStream<HealthCheckResponse>;

    async fn watch(
        &self,
        _: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        Err(Status::unimplemented("this service does not stream; call `Check`"))
    }
}
