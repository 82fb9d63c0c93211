//! The middleware's certificate and key, and what can be wrong with them.

use std::sync::Arc;

use rustls::client::verify_server_cert_signed_by_trust_anchor as verify;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

use crate::clock::rfc3339;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadIdentity {
    #[error(
        "the certificate file has no whole PEM certificate; check that it is not the key, a request or cut short"
    )]
    NoCertificate,
    #[error(
        "the key file has no whole PEM private key; check that it is not the certificate, a public key or cut short"
    )]
    NoKey,
    #[error("the key is encrypted; `openssl pkey -in KEY` prints it without its password")]
    Encrypted,
    #[error(
        "the key is not that of the first certificate; give the right pair, with the server's own certificate first"
    )]
    Mismatch,
    #[error("the first certificate is not valid X.509 version 3; issue it again, with a subjectAltName")]
    Certificate,
    #[error(
        "the key is of a kind that is not supported; use RSA of 2048 to 8192 bits, P-256, P-384, P-521 or Ed25519"
    )]
    KeyKind,
}

#[derive(Clone)]
pub struct Identity {
    pub acceptor: TlsAcceptor,
    certificate: CertificateDer<'static>,
}

impl Identity {
    pub fn new(certificate_pem: &[u8], key_pem: &[u8]) -> Result<Self, BadIdentity> {
        let (certificate_pem, key_pem) = (tidied(certificate_pem), tidied(key_pem));
        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(certificate_pem.as_bytes()).collect();
        let chain = chain.ok().filter(|chain| !chain.is_empty()).ok_or(BadIdentity::NoCertificate)?;
        let key = PrivateKeyDer::from_pem_slice(key_pem.as_bytes()).map_err(|_| {
            if key_pem.contains("ENCRYPTED") { BadIdentity::Encrypted } else { BadIdentity::NoKey }
        })?;
        let certificate = chain[0].clone();
        let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
        let mut config = config.map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => BadIdentity::Mismatch,
            rustls::Error::InvalidCertificate(_) => BadIdentity::Certificate,
            _ => BadIdentity::KeyKind,
        })?;
        config.alpn_protocols = vec![b"h2".into()];
        Ok(Self { acceptor: Arc::new(config).into(), certificate })
    }

    /// Out of date is no reason not to start: the agent would then fence no new sandbox.
    pub fn check_dates(&self, now: UnixTime) -> Result<(), String> {
        // With no roots this always fails, and for the dates first.
        let verified = ParsedCertificate::try_from(&self.certificate)
            .and_then(|certificate| verify(&certificate, &RootCertStore::empty(), &[], now, &[]));
        let Err(rustls::Error::InvalidCertificate(problem)) = verified else { return Ok(()) };
        let date = |time: UnixTime| rfc3339(time.as_secs().cast_signed());
        match problem {
            CertificateError::ExpiredContext { not_after, .. } => {
                Err(format!("the TLS certificate expired at {}; replace it, and restart", date(not_after)))
            }
            CertificateError::NotValidYetContext { not_before, .. } => {
                Err(format!("the TLS certificate is not valid before {}; check the clock", date(not_before)))
            }
            _ => Ok(()),
        }
    }
}

/// The parser skips a block that does not start its line, as after `cat` of a file with a BOM or no last newline.
fn tidied(pem: &[u8]) -> String {
    let text =
        String::from_utf8_lossy(pem).replace('\u{feff}', "").replace("----------BEGIN", "-----\n-----BEGIN");
    text.lines().flat_map(|line| [line.trim(), "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::middleware::Gateway;

    fn identity() -> [String; 2] {
        let it = Gateway::new(&["a"]).unwrap().credentials().clone();
        [it.certificate_pem, it.key_pem].map(|pem| String::from_utf8(pem).unwrap())
    }

    #[test]
    fn a_chain_is_whole_however_it_was_joined() {
        let ([own, key], [issuer, _]) = (identity(), identity());
        for chain in [
            format!("{own}{issuer}"),
            format!("{}{issuer}", own.trim()),
            format!("{own}\u{feff}{issuer}"),
            format!("{own}{issuer}").replace('\n', "\r\n    "),
        ] {
            let config = Identity::new(chain.as_bytes(), key.as_bytes());
            assert!(config.is_ok(), "{chain}");
            assert_eq!(
                CertificateDer::pem_slice_iter(tidied(chain.as_bytes()).as_bytes()).flatten().count(),
                2
            );
        }
    }

    #[test]
    fn a_certificate_that_is_out_of_date_is_named_with_its_date() {
        let (mut params, key) = (rcgen::CertificateParams::default(), rcgen::KeyPair::generate().unwrap());
        (params.not_before, params.not_after) =
            (rcgen::date_time_ymd(2001, 1, 1), rcgen::date_time_ymd(2002, 1, 1));
        let certificate = params.self_signed(&key).unwrap().pem();
        let identity = Identity::new(certificate.as_bytes(), key.serialize_pem().as_bytes()).unwrap();
        let at =
            |secs| identity.check_dates(UnixTime::since_unix_epoch(std::time::Duration::from_secs(secs)));
        assert!(at(900_000_000).unwrap_err().contains("not valid before 2001-01-01"));
        assert_eq!(at(1_000_000_000), Ok(()));
        assert!(at(1_100_000_000).unwrap_err().contains("expired at 2002-01-01"));
    }

    #[test]
    fn each_mistake_is_named() {
        let ([own, key], [other, _]) = (identity(), identity());
        let garbage = |label| format!("-----BEGIN {label}-----\nAAAA\n-----END {label}-----\n");
        for (certificate, key, cause) in [
            (&*key, &*own, BadIdentity::NoCertificate),
            (&own[..100], &key, BadIdentity::NoCertificate),
            (&own, "", BadIdentity::NoKey),
            (&own, &garbage("ENCRYPTED PRIVATE KEY"), BadIdentity::Encrypted),
            (&format!("{other}{own}"), &key, BadIdentity::Mismatch),
            (&garbage("CERTIFICATE"), &key, BadIdentity::Certificate),
            (&own, &garbage("PRIVATE KEY"), BadIdentity::KeyKind),
        ] {
            assert_eq!(Identity::new(certificate.as_bytes(), key.as_bytes()).err(), Some(cause));
        }
    }
}
