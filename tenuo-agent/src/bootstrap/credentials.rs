//! The keys, the certificate and the first trust policy. A secret that exists is never replaced.

use std::path::{Path, PathBuf};

use ed25519_dalek::VerifyingKey;
use ed25519_dalek::pkcs8::spki::der::pem::LineEnding;
use ed25519_dalek::pkcs8::{EncodePrivateKey, EncodePublicKey, KeypairBytes};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::ParsedCertificate;
use tenuo::{PublicKey, SigningKey};

use super::{Error, HOST_NAME, Step, etc};
use crate::account::Account;
use crate::keys;
use crate::middleware::Gateway;

pub const CA: &str = "tls/ca.pem";
pub const GATEWAY_SECRET: &str = "gateway/signing.pem";
pub const GATEWAY_PUBLIC: &str = "gateway/public.pem";
pub const GATEWAY_KEY_ID: &str = "gateway/kid";
/// Where the service of OpenShell's packages keeps its key, below its user's home.
const PACKAGED_KEY: &str = ".local/state/openshell/tls/jwt/public.pem";

/// A secret half may have been moved off the host, so the public one shows that a pair was made.
pub fn operator() -> Vec<Step> {
    let mut steps = Vec::new();
    for name in ["issuer", "policy"] {
        let [secret, public] = ["key", "pub"].map(|ending| etc(&format!("keys/{name}.{ending}")));
        if !public.exists() && !secret.exists() {
            let key = SigningKey::generate();
            steps.push(Step::secret(secret, const_hex::encode(key.secret_key_bytes()) + "\n", None));
            steps.push(Step::public(public, keys::to_hex(&key.public_key()) + "\n"));
        }
    }
    // The middleware may read all of the policy's folder, so no key is kept there.
    let path = etc("trust/policy.json");
    steps.extend((!path.exists()).then(|| Step::StartPolicy { path, signing_key: etc("keys/policy.key") }));
    steps
}

/// The authority's own key is thrown away, so it can vouch for nothing else.
pub fn tls(host: &str) -> Result<Vec<Step>, Error> {
    let certificate = etc("tls/server.pem");
    if certificate.exists() {
        return if is_for(&certificate, host) {
            Ok(Vec::new())
        } else {
            let path = certificate.display();
            Err(Error::Usage(format!(
                "{path} is no certificate for {host}; check --host, or delete it to get a new one"
            )))
        };
    }
    let mut names = vec![HOST_NAME, "localhost", "127.0.0.1", "::1"];
    names.extend((!names.contains(&host)).then_some(host));
    let made = Gateway::new(&names).map_err(Error::Generate)?;
    Ok(vec![
        Step::public(etc(CA), made.ca_pem()),
        Step::secret(etc("tls/server.key"), made.credentials().key_pem.clone(), None),
        Step::public(certificate, made.credentials().certificate_pem.clone()),
    ])
}

fn is_for(certificate: &Path, host: &str) -> bool {
    let check = || {
        let der = CertificateDer::from_pem_file(certificate).ok()?;
        let (parsed, name) = (ParsedCertificate::try_from(&der).ok()?, ServerName::try_from(host).ok()?);
        rustls::client::verify_server_name(&parsed, &name).ok()
    };
    check().is_some()
}

/// The middleware cannot start without the gateway's key, nor the gateway without the middleware. So a gateway
/// that has no key yet is given one. Also says whether the key in force is such a one.
pub fn gateway(given: Option<&Path>, account: &Account) -> Result<(Vec<Step>, bool), Error> {
    let (public, secret) = (etc(GATEWAY_PUBLIC), etc(GATEWAY_SECRET));
    let known = public.exists().then(|| keys::read_public(&public));
    let packaged = Some(account.dir.join(PACKAGED_KEY)).filter(|path| path.exists());
    let (key, steps) = match (given.map(PathBuf::from), known, packaged) {
        (Some(path), known, _) | (None, known @ None, Some(path)) => {
            let key = keys::read_public_pem(&path)?;
            let is_known = known.is_some_and(|known| known.is_ok_and(|known| known == key));
            let copy = Step::public(public, public_pem(&key)?);
            (key, Vec::from_iter((!is_known).then_some(copy)))
        }
        (None, Some(known), _) => (known?, Vec::new()),
        (None, None, None) => {
            let key = if secret.exists() { keys::read_secret(&secret)? } else { SigningKey::generate() };
            let pem = KeypairBytes { secret_key: key.secret_key_bytes(), public_key: None }
                .to_pkcs8_pem(LineEnding::LF);
            let steps = vec![
                Step::secret(
                    secret,
                    pem.map_err(|it| Error::Generate(it.into()))?.as_bytes(),
                    Some(account.uid),
                ),
                Step::public(etc(GATEWAY_KEY_ID), key.public_key().fingerprint() + "\n"),
                Step::public(public, public_pem(&key.public_key())?),
            ];
            return Ok((steps, true));
        }
    };
    Ok((steps, keys::read_secret(&secret).is_ok_and(|ours| ours.public_key() == key)))
}

fn public_pem(key: &PublicKey) -> Result<String, Error> {
    let key = VerifyingKey::from_bytes(&key.to_bytes()).map_err(|error| Error::Generate(error.into()))?;
    key.to_public_key_pem(LineEnding::LF).map_err(|error| Error::Generate(error.into()))
}
