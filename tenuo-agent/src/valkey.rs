//! The connection to Valkey or Redis, which carries replay state and proofs.

use std::path::Path;
use std::time::Duration;

use redis::aio::{ConnectionLike, ConnectionManager, ConnectionManagerConfig};
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::io::tcp::TcpSettings;
use redis::{Client, Cmd, IntoConnectionInfo, Pipeline, RedisFuture, RedisResult, TlsCertificates, Value};
use tokio::runtime::Handle;
use tokio_util::context::TokioContext;
use url::Url;

use crate::userfile::{self, FileError};

/// How long the store gets to answer.
pub const TIMEOUT: Duration = Duration::from_secs(1);
/// A connection whose data goes unacknowledged for this long is made anew. TCP alone would try for a
/// quarter of an hour, at ever longer intervals.
const DEAD: Duration = Duration::from_secs(3);

/// Has no `Debug`, since the URLs hold passwords.
#[derive(Clone)]
pub struct ValkeySettings {
    /// One server, or with `cluster` some nodes of a cluster.
    urls: Vec<Url>,
    cluster: bool,
    /// Replicas of one deployment share it.
    pub key_prefix: String,
    /// The authority that `rediss://` trusts, in PEM, instead of the system's.
    ca_pem: Option<Vec<u8>>,
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidStore {
    /// It does not repeat the URL, which holds a password.
    #[error("the replay store's URL is not valid: {0}")]
    Url(#[from] url::ParseError),
    #[error(
        "the replay store is named both by one URL and by cluster URLs; remove one, or unset TENUO_REPLAY_REDIS_URL"
    )]
    Both,
    #[error(transparent)]
    Ca(#[from] FileError),
}

impl ValkeySettings {
    /// `None` if no server is named.
    pub fn new(
        url: Option<String>,
        cluster: Vec<String>,
        ca: Option<&Path>,
        key_prefix: &str,
    ) -> Result<Option<Self>, InvalidStore> {
        if url.is_some() && !cluster.is_empty() {
            return Err(InvalidStore::Both);
        }
        let settings = Self {
            urls: url.iter().chain(&cluster).map(|url| Url::parse(url.trim())).collect::<Result<_, _>>()?,
            cluster: !cluster.is_empty(),
            key_prefix: key_prefix.into(),
            ca_pem: ca.map(|path| userfile::read_text(path, 1 << 20)).transpose()?.map(Vec::from),
        };
        Ok(Some(settings).filter(|settings| !settings.urls.is_empty()))
    }

    /// Whether every server is reached over TLS and with a password.
    pub fn is_protected(&self) -> bool {
        self.urls.iter().all(|url| matches!(url.scheme(), "rediss" | "valkeys") && url.password().is_some())
    }
}

/// It connects again by itself after a failure.
#[derive(Clone)]
pub struct Connection {
    client: Store,
    /// Where it was opened. Its tasks must not land on a sandbox's thread, which may be busy or end.
    home: Handle,
}

#[derive(Clone)]
enum Store {
    Single(ConnectionManager),
    Cluster(ClusterConnection),
}

impl Connection {
    pub async fn open(settings: &ValkeySettings) -> RedisResult<Self> {
        Ok(Self { client: Store::open(settings).await?, home: Handle::current() })
    }
}

impl Store {
    async fn open(settings: &ValkeySettings) -> RedisResult<Self> {
        let certificates =
            settings.ca_pem.clone().map(|pem| TlsCertificates { client_tls: None, root_cert: Some(pem) });
        let mut urls = settings.urls.iter().map(Url::as_str);
        let tcp = TcpSettings::default().set_nodelay(true).set_user_timeout(DEAD);
        if settings.cluster {
            let mut client = ClusterClient::builder(urls)
                .connection_timeout(TIMEOUT)
                .response_timeout(TIMEOUT)
                .retries(2)
                .tcp_settings(tcp);
            if let Some(certificates) = certificates {
                client = client.certs(certificates);
            }
            return Ok(Self::Cluster(client.build()?.get_async_connection().await?));
        }
        let server = urls.next().unwrap_or_default().into_connection_info()?.set_tcp_settings(tcp);
        let client = match certificates {
            Some(certificates) => Client::build_with_tls(server, certificates)?,
            None => Client::open(server)?,
        };
        let config = ConnectionManagerConfig::new()
            .set_number_of_retries(1)
            .set_connection_timeout(Some(TIMEOUT))
            .set_response_timeout(Some(TIMEOUT));
        Ok(Self::Single(ConnectionManager::new_with_config(client, config).await?))
    }
}

impl ConnectionLike for Connection {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        let answer = match &mut self.client {
            Store::Single(server) => server.req_packed_command(command),
            Store::Cluster(cluster) => cluster.req_packed_command(command),
        };
        Box::pin(TokioContext::new(answer, self.home.clone()))
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        commands: &'a Pipeline,
        skip: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        let answers = match &mut self.client {
            Store::Single(server) => server.req_packed_commands(commands, skip, count),
            Store::Cluster(cluster) => cluster.req_packed_commands(commands, skip, count),
        };
        Box::pin(TokioContext::new(answers, self.home.clone()))
    }

    fn get_db(&self) -> i64 {
        match &self.client {
            Store::Single(server) => server.get_db(),
            Store::Cluster(cluster) => cluster.get_db(),
        }
    }
}
