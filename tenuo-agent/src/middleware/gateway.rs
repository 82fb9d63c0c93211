//! The part of an OpenShell gateway that lets a supervisor call the middleware: certificates and tokens.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tenuo::SigningKey;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, ClientTlsConfig};

use super::{Credentials, TokenIssuer, default_audience};
use crate::sandbox_id::SandboxId;

pub(super) type Error = Box<dyn std::error::Error + Send + Sync>;

/// Fresh keys, held in memory, for a middleware and the supervisors of one process.
pub struct Gateway {
    credentials: Credentials,
    ca_pem: String,
    tokens: TokenIssuer,
}

impl Gateway {
    pub const ID: &str = "tenuo-agent";

    /// Makes an authority, and under it a certificate for these host names or addresses.
    pub fn new(names: &[&str]) -> Result<Self, Error> {
        let mut ca = CertificateParams::default();
        ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        ca.distinguished_name.push(DnType::CommonName, "tenuo-agent gateway");
        let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;
        let key = KeyPair::generate()?;
        let mut server = CertificateParams::new(names.iter().map(|&name| name.into()).collect::<Vec<_>>())?;
        server.distinguished_name.push(DnType::CommonName, "tenuo-agent middleware");
        let signing_key = SigningKey::generate();
        let credentials = Credentials {
            certificate_pem: server.signed_by(&key, &ca)?.pem().into(),
            key_pem: key.serialize_pem().into(),
            gateway_key: signing_key.public_key(),
            gateway_id: Self::ID.into(),
            key_id: Some(signing_key.public_key().fingerprint()),
        };
        Ok(Self { credentials, ca_pem: ca.pem(), tokens: TokenIssuer::new(Self::ID, &signing_key)? })
    }

    /// What the middleware needs.
    pub fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    pub fn ca_pem(&self) -> &str {
        &self.ca_pem
    }

    /// What a client needs to trust the middleware.
    pub fn client_tls(&self) -> ClientTlsConfig {
        ClientTlsConfig::new().ca_certificate(Certificate::from_pem(&self.ca_pem))
    }

    /// The `authorization` value for a sandbox's supervisor, or with `None` for the gateway itself.
    pub fn bearer(&self, sandbox: Option<&SandboxId>) -> Result<AsciiMetadataValue, Error> {
        self.tokens.bearer(&default_audience(), sandbox)
    }
}
