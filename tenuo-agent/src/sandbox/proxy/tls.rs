//! TLS on both sides: a CA that exists only in this process, and the host's roots for upstreams.

use std::io;
use std::sync::{Arc, OnceLock};

use quick_cache::sync::Cache;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose,
    IsCa, KeyPair, KeyUsagePurpose,
};
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use crate::sandbox_id::SandboxId;

const HTTP_1_1: &[u8] = b"http/1.1";
const CACHED_HOSTS: usize = 256;

pub(super) struct Tls {
    ca: CertifiedIssuer<'static, KeyPair>,
    servers: Cache<String, Arc<ServerConfig>>,
    roots_pem: Vec<u8>,
    /// Made at first use, since reading the roots takes milliseconds.
    client: OnceLock<Result<Arc<ClientConfig>, rustls::Error>>,
}

impl Tls {
    pub fn new(id: &SandboxId, roots_pem: &[u8]) -> Result<Self, rcgen::Error> {
        let mut ca = CertificateParams::default();
        ca.distinguished_name.push(DnType::OrganizationName, "tenuo-agent sandbox");
        ca.distinguished_name.push(DnType::CommonName, id.as_str());
        ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        ca.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;
        Ok(Self {
            ca,
            servers: Cache::new(CACHED_HOSTS),
            roots_pem: roots_pem.into(),
            client: OnceLock::new(),
        })
    }

    pub fn ca_pem(&self) -> String {
        self.ca.pem()
    }

    pub fn roots_pem(&self) -> &[u8] {
        &self.roots_pem
    }

    /// Answers the workload as `host`, whatever name its handshake asks for.
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &str,
        stream: S,
    ) -> io::Result<server::TlsStream<S>> {
        let config = self.servers.get_or_insert_with(host, || self.server(host)).map_err(io::Error::other)?;
        TlsAcceptor::from(config).accept(stream).await
    }

    pub async fn connect(&self, host: &str, stream: TcpStream) -> io::Result<client::TlsStream<TcpStream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let config = self.client.get_or_init(|| self.client()).clone().map_err(io::Error::other)?;
        TlsConnector::from(config).connect(name, stream).await
    }

    fn server(&self, host: &str) -> Result<Arc<ServerConfig>, Box<dyn std::error::Error + Send + Sync>> {
        let mut leaf = CertificateParams::new([host.to_owned()])?;
        leaf.distinguished_name = DistinguishedName::new();
        leaf.distinguished_name.push(DnType::OrganizationName, "tenuo-agent proxy");
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python verifies strictly from 3.13, and asks for this.
        leaf.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let chain = vec![leaf.signed_by(&key, &self.ca)?.der().clone()];
        let mut config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key.into())?;
        config.alpn_protocols = vec![HTTP_1_1.into()];
        Ok(config.into())
    }

    fn client(&self) -> Result<Arc<ClientConfig>, rustls::Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&self.roots_pem).flatten());
        let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        Ok(builder
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth()
            .into())
    }
}
