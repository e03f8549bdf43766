//! A service behind mutual TLS that admits one client by name, and a client that outlives its restarts.
//! `examples/mutual_tls.sh` makes the certificates, and runs the two in network namespaces of their own.
//!
//!     mutual_tls serve auto://0.0.0.0:7471 server    # reads ca.pem, server.pem and server.key
//!     mutual_tls count auto://HOST:7471 alice

use std::sync::Arc;
use std::time::Duration;

use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use verbstream::{Config, ErrorKind, PeerInfo};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

#[tokio::main]
async fn main() -> Result {
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [role, addr, name] if role == "serve" => serve(with_tls(name)?, addr).await,
        [role, addr, name] if role == "count" => count(with_tls(name)?, addr).await,
        _ => Err("usage: mutual_tls serve|count ADDRESS NAME".into()),
    }
}

/// Settings with which either end proves that it is `name`, and checks its peer.
fn with_tls(name: &str) -> Result<Config> {
    let chain = CertificateDer::pem_file_iter(format!("{name}.pem"))?
        .collect::<std::result::Result<Vec<_>, _>>()?;
    let key = PrivateKeyDer::from_pem_file(format!("{name}.key"))?;
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file("ca.pem")?)?;

    let clients =
        WebPkiClientVerifier::builder_with_provider(Arc::new(roots.clone()), provider()).build()?;
    let server = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(clients)
        .with_single_cert(chain.clone(), key.clone_key())?;
    let client = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_client_auth_cert(chain, key)?;
    Ok(Config::new().tls_server(Arc::new(server)).tls_client(Arc::new(client)))
}

fn has_name(peer: &PeerInfo, name: &str) -> bool {
    let Some([own, ..]) = peer.certificates() else { return false };
    let (Ok(own), Ok(name)) = (ParsedCertificate::try_from(own), ServerName::try_from(name)) else {
        return false;
    };
    rustls::client::verify_server_name(&own, &name).is_ok()
}

async fn serve(config: Config, addr: &str) -> Result {
    let mut rx = config.admit(|peer| has_name(peer, "alice")).listen(addr).await?.into_recv_queue();
    while let Some(batch) = rx.next_batch(256).await? {
        batch.reply_with(|request, reply| reply.extend(request.to_ascii_uppercase()))?;
    }
    Ok(())
}

async fn count(config: Config, addr: &str) -> Result {
    let config = config.tls_server_name("server").retry_connect(Duration::from_secs(30));
    let mut next = 1;
    loop {
        // Only the program knows where to go on: here, at the first request that got no answer.
        match ask_from(&mut next, &config, addr).await {
            Err(error) if error.kind() == ErrorKind::PeerLost => println!("lost the server"),
            outcome => return Ok(outcome?),
        }
    }
}

async fn ask_from(next: &mut u32, config: &Config, addr: &str) -> verbstream::Result<()> {
    let mut connection = config.connect(addr).await?;
    println!("connected over {}", connection.transport());
    let (rx, tx) = connection.split();
    while *next <= 10 {
        tx.send(format!("request {next}").as_bytes()).await?;
        let Some(answer) = rx.recv().await? else { break };
        println!("{}", String::from_utf8_lossy(&answer));
        *next += 1;
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    tx.shutdown().await
}

#[allow(
    deprecated,
    reason = "ring lacks post-quantum keys, but builds in seconds, unlike aws-lc-rs"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}
