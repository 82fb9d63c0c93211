//! The part of an OpenShell gateway that lets a supervisor call the middleware: certificates and tokens.

use aws_lc_rs::signature::Ed25519KeyPair;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tenuo::SigningKey;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, ClientTlsConfig};

use super::caller::{self, Claims};
use super::{Credentials, DEFAULT_AUDIENCE};
use crate::clock::unix_now;
use crate::sandbox_id::SandboxId;

type Error = Box<dyn std::error::Error + Send + Sync>;

/// Fresh keys, held in memory, for a middleware and the supervisors of one process.
pub struct Gateway {
    credentials: Credentials,
    ca_pem: String,
    tokens: TokenIssuer,
}

/// Signs extension tokens with a gateway's key.
pub struct TokenIssuer {
    issuer: String,
    key_id: String,
    key: EncodingKey,
}

impl Gateway {
    pub const ID: &str = "tenuo-agent";
    /// How long a token lasts. Get another before then.
    pub const TOKEN_SECS: i64 = 900;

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
        self.tokens.bearer(DEFAULT_AUDIENCE, sandbox)
    }
}

impl TokenIssuer {
    pub fn new(gateway_id: &str, key: &SigningKey) -> Result<Self, Error> {
        let pkcs8 = Ed25519KeyPair::from_seed_unchecked(&key.secret_key_bytes())?.to_pkcs8v1()?;
        let (issuer, key_id) = (caller::issuer(gateway_id), key.public_key().fingerprint());
        Ok(Self { issuer, key_id, key: EncodingKey::from_ed_der(pkcs8.as_ref()) })
    }

    pub fn bearer(&self, audience: &str, sandbox: Option<&SandboxId>) -> Result<AsciiMetadataValue, Error> {
        let mut header = Header::new(Algorithm::EdDSA);
        (header.typ, header.kid) = (Some(caller::TOKEN_TYPE.into()), Some(self.key_id.clone()));
        let (issuer, now) = (self.issuer.clone(), unix_now());
        let claims = Claims {
            sub: sandbox.map_or(issuer.clone(), |id| format!("spiffe://openshell/sandbox/{id}")),
            iss: issuer,
            aud: audience.into(),
            iat: now,
            exp: now + Gateway::TOKEN_SECS,
            jti: uuid::Uuid::new_v4().to_string(),
            caller_kind: sandbox.map_or("gateway", |_| "supervisor").into(),
            sandbox_id: sandbox.cloned(),
        };
        Ok(format!("Bearer {}", jsonwebtoken::encode(&header, &claims, &self.key)?).try_into()?)
    }
}
