//! The middleware's certificate and key, and what can be wrong with them.

use std::sync::Arc;

use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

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

pub fn acceptor(certificate_pem: &[u8], key_pem: &[u8]) -> Result<TlsAcceptor, BadIdentity> {
    let (certificate_pem, key_pem) = (tidied(certificate_pem), tidied(key_pem));
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(certificate_pem.as_bytes()).collect();
    let chain = chain.ok().filter(|chain| !chain.is_empty()).ok_or(BadIdentity::NoCertificate)?;
    let key = PrivateKeyDer::from_pem_slice(key_pem.as_bytes()).map_err(|_| {
        if key_pem.contains("ENCRYPTED") { BadIdentity::Encrypted } else { BadIdentity::NoKey }
    })?;
    let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
    let mut config = config.map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => BadIdentity::Mismatch,
        rustls::Error::InvalidCertificate(_) => BadIdentity::Certificate,
        _ => BadIdentity::KeyKind,
    })?;
    config.alpn_protocols = vec![b"h2".into()];
    Ok(Arc::new(config).into())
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
            let config = acceptor(chain.as_bytes(), key.as_bytes());
            assert!(config.is_ok(), "{chain}");
            assert_eq!(
                CertificateDer::pem_slice_iter(tidied(chain.as_bytes()).as_bytes()).flatten().count(),
                2
            );
        }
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
            assert_eq!(acceptor(certificate.as_bytes(), key.as_bytes()).err(), Some(cause));
        }
    }
}
