//! Certificates, made for each run.

use std::sync::{Arc, LazyLock};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

/// A certificate and its key.
pub type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

/// The one that signs the listeners of [`Transport::Tls`](crate::Transport::Tls).
pub static AUTHORITY: LazyLock<Authority> =
    LazyLock::new(|| Authority::new("the tests' authority"));

/// A certificate authority.
#[derive(Debug)]
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    /// One with a new key.
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, name);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// Its own certificate.
    pub fn certificate(&self) -> &CertificateDer<'static> {
        self.0.der()
    }

    /// An identity for `name` that is valid until the start of `year`.
    pub fn issue(&self, name: &str, year: i32) -> Identity {
        let (mut params, key) =
            (CertificateParams::new([name.to_owned()]).unwrap(), KeyPair::generate().unwrap());
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        (
            vec![params.signed_by(&key, &self.0).unwrap().der().clone()],
            key.serialize_der().try_into().unwrap(),
        )
    }
}

fn roots(root: &CertificateDer<'static>) -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add(root.clone()).unwrap();
    Arc::new(roots)
}

/// A listener's settings. With a `root`, it requires a certificate of each client.
pub fn server((chain, key): Identity, root: Option<&CertificateDer<'static>>) -> Arc<ServerConfig> {
    let verifier = root.map_or_else(WebPkiClientVerifier::no_client_auth, |root| {
        WebPkiClientVerifier::builder_with_provider(roots(root), provider()).build().unwrap()
    });
    Arc::new(
        ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)
            .unwrap(),
    )
}

/// A client's settings.
pub fn client(identity: Option<Identity>, root: &CertificateDer<'static>) -> Arc<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots(root));
    Arc::new(match identity {
        Some((chain, key)) => builder.with_client_auth_cert(chain, key).unwrap(),
        None => builder.with_no_client_auth(),
    })
}

#[allow(
    deprecated,
    reason = "ring lacks post-quantum keys, but builds in seconds, unlike aws-lc-rs"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}
