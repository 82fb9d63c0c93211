//! Signs the tokens that a supervisor shows the middleware, as an OpenShell gateway does.

use aws_lc_rs::signature::Ed25519KeyPair;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use tenuo::SigningKey;
use tonic::metadata::AsciiMetadataValue;

use super::caller::{self, Claims};
use super::gateway::Error;
use crate::clock::unix_now;
use crate::sandbox_id::SandboxId;

const LIFETIME_SECS: i64 = 900;

pub struct TokenIssuer {
    issuer: String,
    key_id: String,
    key: EncodingKey,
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
            exp: now + LIFETIME_SECS,
            jti: uuid::Uuid::new_v4().to_string(),
            caller_kind: sandbox.map_or("gateway", |_| "supervisor").into(),
            sandbox_id: sandbox.cloned(),
        };
        Ok(format!("Bearer {}", jsonwebtoken::encode(&header, &claims, &self.key)?).try_into()?)
    }
}
