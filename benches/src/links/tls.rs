//! The same TLS settings for verbstream and for tokio-rustls.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use tokio::net::TcpStream;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use verbstream::Config;
use verbstream_workloads::Role;

use super::rendezvous;

const HOST: &str = "127.0.0.1";

/// Where the server leaves its certificate for the client, which has the same parent.
fn certificate_file() -> PathBuf {
    std::env::temp_dir()
        .join(format!("verbstream-bench-{}.der", std::os::unix::process::parent_id()))
}

fn server() -> Result<Arc<ServerConfig>> {
    let made = rcgen::generate_simple_self_signed([HOST.to_owned()])?;
    std::fs::write(certificate_file(), made.cert.der())?;
    let key = made.signing_key.serialize_der().try_into().map_err(anyhow::Error::msg)?;
    Ok(Arc::new(
        ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![made.cert.der().clone()], key)?,
    ))
}

fn client() -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add(std::fs::read(certificate_file())?.into())?;
    std::fs::remove_file(certificate_file())?;
    Ok(Arc::new(
        ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth(),
    ))
}

pub(super) fn protect(config: Config, role: Role) -> Result<Config> {
    Ok(if role == Role::Server {
        config.tls_server(server()?)
    } else {
        config.tls_client(client()?)
    })
}

pub(super) async fn connect(role: Role, address: &str) -> Result<TlsStream<TcpStream>> {
    Ok(match role {
        Role::Server => TlsAcceptor::from(server()?)
            .accept(rendezvous::connect_tcp(role, address).await?)
            .await?
            .into(),
        Role::Client => TlsConnector::from(client()?)
            .connect(HOST.try_into()?, rendezvous::connect_tcp(role, address).await?)
            .await?
            .into(),
    })
}

#[allow(
    deprecated,
    reason = "ring lacks post-quantum keys, but builds in seconds, unlike aws-lc-rs"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}
