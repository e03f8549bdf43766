//! The options of TLS.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use clap::Args;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use verbstream::Config;

use crate::exit::Usage;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "TLS, for tcp:// and auto://")]
pub(crate) struct Tls {
    /// This end's certificate chain, in PEM; a listener needs one
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The authorities that sign the peer's certificate; a client needs this, and a listener then asks each for one
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// The name that the listener's certificate must have [default: the host of the address]
    #[arg(long, value_name = "NAME", requires = "tls_ca")]
    tls_name: Option<String>,
}

impl Tls {
    pub(crate) fn apply(&self, mut config: Config) -> Result<Config> {
        let chain = self
            .tls_cert
            .as_deref()
            .map(|path| read::<CertificateDer>(path, "--tls-cert", "certificate"))
            .transpose()?;
        let key = self.tls_key.as_deref().map(|path| {
            read::<PrivateKeyDer>(path, "--tls-key", "private key that is not encrypted")
        });
        let identity = chain.zip(key.transpose()?.map(|mut keys| keys.remove(0)));
        let roots = self.tls_ca.as_deref().map(roots).transpose()?;
        let unfit = |error| {
            Usage(format!(
                "--tls-cert and --tls-key cannot be used: {error}; give a certificate with a subjectAltName, and its own key"
            ))
        };
        if let Some((chain, key)) = &identity {
            let verifier = match &roots {
                Some(roots) => {
                    WebPkiClientVerifier::builder_with_provider(roots.clone(), provider())
                        .build()?
                }
                None => WebPkiClientVerifier::no_client_auth(),
            };
            let server = ServerConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()?
                .with_client_cert_verifier(verifier)
                .with_single_cert(chain.clone(), key.clone_key());
            config = config.tls_server(Arc::new(server.map_err(unfit)?));
        }
        if let Some(roots) = roots {
            let client = ClientConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()?
                .with_root_certificates(roots);
            config = config.tls_client(Arc::new(match identity {
                Some((chain, key)) => client.with_client_auth_cert(chain, key).map_err(unfit)?,
                None => client.with_no_client_auth(),
            }));
        }
        Ok(self.tls_name.iter().fold(config, Config::tls_server_name))
    }
}

fn roots(path: &Path) -> Result<Arc<RootCertStore>, Usage> {
    let mut roots = RootCertStore::empty();
    for certificate in read(path, "--tls-ca", "certificate")? {
        roots
            .add(certificate)
            .map_err(|error| Usage(format!("--tls-ca {path:?} is unusable: {error}")))?;
    }
    Ok(Arc::new(roots))
}

/// Every `what` in a file: at least one.
fn read<T: PemObject>(path: &Path, flag: &str, what: &str) -> Result<Vec<T>, Usage> {
    let bad = |why: String| Usage(format!("{flag} {path:?} {why}"));
    let bytes = std::fs::read(path).map_err(|error| bad(format!("cannot be read: {error}")))?;
    // An editor may have added a byte-order mark, and a paste some indentation.
    let text = String::from_utf8_lossy(&bytes);
    let text = String::from_iter(
        text.lines().flat_map(|line| [line.trim_start_matches('\u{feff}').trim(), "\n"]),
    );
    let found = Result::<Vec<T>, _>::from_iter(T::pem_slice_iter(text.as_bytes()));
    let found = found.ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| {
        bad(format!(
            "has no {what}, or is damaged; give a PEM file as openssl writes it, in ASCII or UTF-8"
        ))
    })
}

#[allow(
    deprecated,
    reason = "ring lacks post-quantum keys, but builds in seconds, unlike aws-lc-rs"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}
