//! `tenuo-agent serve`

use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use url::Url;

use super::exit::{Failure, OrExit, Outcome, Status};
use crate::authority::{self, OpenError, Settings, ValkeySettings};
use crate::middleware::{self, Config, Credentials, Security, ServeError, Server};
use crate::{keys, paths, userfile};

const MAX_PEM_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The trust policy, which is reloaded when it changes
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
    /// Where OpenShell reaches the middleware
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:50051")]
    listen: SocketAddr,
    /// Where /live, /ready and /metrics are served
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:9090")]
    admin_listen: SocketAddr,
    /// Also see responses, to sign for results and limit their size (OpenShell 0.1.x)
    #[arg(long, env = "TENUO_EVALUATE_RESULTS", value_parser = BoolishValueParser::new())]
    evaluate_results: bool,
    /// The rate limit of each sandbox; 0 for none
    #[arg(long, value_name = "N", default_value_t = authority::DEFAULT_CALLS_PER_SEC)]
    max_calls_per_sec: u32,
    #[command(flatten)]
    callers: CallerArgs,
    #[command(flatten)]
    loading: PolicyArgs,
    #[command(flatten)]
    receipts: ReceiptArgs,
    #[command(flatten)]
    replay: ReplayArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Callers")]
struct CallerArgs {
    /// Use no TLS and check no caller; on loopback only
    #[arg(long, conflicts_with_all = ["tls_cert", "tls_key", "openshell_jwt_public_key", "openshell_gateway_id", "openshell_jwt_key_id"])]
    insecure_dev: bool,
    /// The middleware's certificate chain, in PEM
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// The gateway's jwt/public.pem
    #[arg(long, value_name = "FILE")]
    openshell_jwt_public_key: Option<PathBuf>,
    /// The gateway's id, which is "openshell" unless its configuration sets one
    #[arg(long, value_name = "ID")]
    openshell_gateway_id: Option<String>,
    /// Accept only tokens with this kid
    #[arg(long, value_name = "KID")]
    openshell_jwt_key_id: Option<String>,
    /// The audience in the middleware's registration
    #[arg(long, default_value = middleware::DEFAULT_AUDIENCE)]
    audience: String,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Policy")]
struct PolicyArgs {
    /// The public key, or its file, that must have signed the policy
    #[arg(
        long,
        value_name = "KEY",
        env = "TENUO_POLICY_SIGNING_KEY",
        conflicts_with = "allow_unsigned_policy"
    )]
    policy_signing_key: Option<String>,
    /// Take the policy without a signature
    #[arg(long)]
    allow_unsigned_policy: bool,
    /// Accept a policy that turns approval_replay_protection off
    #[arg(long)]
    allow_reusable_approvals: bool,
    /// How often to read the policy, besides when it is seen to change
    #[arg(long, value_name = "SECS", default_value = "5")]
    policy_reload_secs: NonZeroU64,
    /// Report not ready once the policy has failed to load for this long
    #[arg(long, value_name = "SECS", default_value = "30")]
    policy_max_stale_secs: NonZeroU64,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Receipts")]
struct ReceiptArgs {
    /// The key that signs receipts, made if it is missing [default: receipt.key in the state folder]
    #[arg(long, value_name = "FILE")]
    receipt_key: Option<PathBuf>,
    /// The receipt log [default: receipts/receipts.jsonl in the state folder]
    #[arg(long, value_name = "FILE")]
    receipt_log: Option<PathBuf>,
    /// Accepted for tenuo-openshell's sake; receipts are always required
    #[arg(long)]
    require_receipts: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Replay state shared by replicas")]
struct ReplayArgs {
    /// A Valkey or Redis server, as rediss://:PASSWORD@HOST:PORT
    #[arg(long, value_name = "URL", env = "TENUO_REPLAY_REDIS_URL", hide_env_values = true)]
    replay_redis_url: Option<String>,
    /// Nodes of a cluster, separated by commas
    #[arg(long, value_name = "URLS", env = "TENUO_REPLAY_REDIS_CLUSTER_URLS", hide_env_values = true)]
    #[arg(value_delimiter = ',', conflicts_with = "replay_redis_url")]
    replay_redis_cluster_urls: Vec<String>,
    /// The store's certificate authority, in PEM, instead of the system's
    #[arg(long, value_name = "FILE")]
    replay_redis_ca: Option<PathBuf>,
    /// Shared by the replicas of one deployment, and by no other
    #[arg(long, value_name = "PREFIX", default_value = authority::DEFAULT_KEY_PREFIX)]
    replay_key_prefix: String,
    /// Accept a store without TLS or a password
    #[arg(long)]
    allow_plaintext_replay: bool,
    /// Accepted for tenuo-openshell's sake; without a shared store, replay state is kept on disk
    #[arg(long)]
    allow_in_memory_replay: bool,
}

pub fn run(args: Args) -> Outcome {
    let (listen, admin_listen) = (args.listen, args.admin_listen);
    if args.callers.insecure_dev && !listen.ip().to_canonical().is_loopback() {
        return Err(ServeError::NotLoopback(listen)).or_usage();
    }
    let config = args.config()?;
    if std::env::var_os("OTEL_EXPORTER_OTLP_ENDPOINT").is_some() {
        tracing::warn!(
            "OTEL_EXPORTER_OTLP_ENDPOINT is ignored: decisions go to receipts and /metrics, not to traces"
        );
    }
    super::block_on(async {
        let mut interrupt = signal(SignalKind::interrupt()).or_unknown()?;
        let mut terminate = signal(SignalKind::terminate()).or_unknown()?;
        let mut hangup = signal(SignalKind::hangup()).or_unknown()?;
        let server = Server::open(config).await.map_err(|error| match error {
            ServeError::Open(OpenError::Replay(_)) => Failure::new(Status::Unknown, error),
            _ => Failure::new(Status::Usage, error),
        })?;
        let (listener, admin) =
            (bind(listen, "--listen").await?, bind(admin_listen, "--admin-listen").await?);
        let authority = server.authority().clone();
        if let Err(problem) = authority.readiness() {
            tracing::warn!("not ready: {problem}");
        }
        tracing::info!(
            "listening on {}, admin on {}; policy version {}; receipts are signed by {}",
            listener.local_addr().or_unknown()?,
            admin.local_addr().or_unknown()?,
            authority.gauges().policy_version,
            keys::to_hex(authority.receipt_signer()),
        );
        let shutdown = async {
            loop {
                tokio::select! {
                    _ = interrupt.recv() => return,
                    _ = terminate.recv() => return,
                    _ = hangup.recv() => {
                        let authority = authority.clone();
                        tokio::task::spawn_blocking(move || authority.policy().reload());
                    }
                }
            }
        };
        server.serve(listener, Some(admin), shutdown).await.or_unknown()?;
        Ok(Status::Yes)
    })
}

async fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener, Failure> {
    let refused = |error| format!("cannot listen on {address}: {error}; choose another address with {flag}");
    TcpListener::bind(address).await.map_err(refused).or_usage()
}

impl Args {
    fn config(self) -> Result<Config, Failure> {
        let production = !self.callers.insecure_dev;
        let security = self.callers.security()?;
        let loading = self.loading;
        if production && loading.policy_signing_key.is_none() && !loading.allow_unsigned_policy {
            let problem = "whoever can write the policy chooses the issuers; give --policy-signing-key, or --allow-unsigned-policy";
            return Err(problem).or_usage();
        }
        let mut settings = Settings::new(self.policy, paths::state_dir());
        settings.policy.signing_key =
            loading.policy_signing_key.as_deref().map(keys::public_argument).transpose().or_usage()?;
        settings.policy.allow_reusable_approvals = loading.allow_reusable_approvals || !production;
        settings.policy.reload = Duration::from_secs(loading.policy_reload_secs.get());
        let max_stale = Duration::from_secs(loading.policy_max_stale_secs.get());
        settings.policy.max_stale =
            max_stale.max(settings.policy.reload.saturating_add(Duration::from_secs(1)));
        settings.receipt_key = self.receipts.receipt_key.unwrap_or(settings.receipt_key);
        settings.receipt_log = self.receipts.receipt_log.unwrap_or(settings.receipt_log);
        settings.evaluate_results = self.evaluate_results;
        settings.calls_per_sec = NonZeroU32::new(self.max_calls_per_sec);
        settings.valkey = self.replay.settings(production)?;
        Ok(Config { authority: settings, security, audience: self.callers.audience })
    }
}

impl CallerArgs {
    fn security(&self) -> Result<Security, Failure> {
        if self.insecure_dev {
            tracing::warn!("--insecure-dev: any local process can ask for decisions in any sandbox's name");
            return Ok(Security::InsecureDev);
        }
        let (Some(certificate), Some(key), Some(gateway_key), Some(gateway_id)) =
            (&self.tls_cert, &self.tls_key, &self.openshell_jwt_public_key, &self.openshell_gateway_id)
        else {
            return Err(
                "give all of --tls-cert, --tls-key, --openshell-jwt-public-key and --openshell-gateway-id, \
                        or --insecure-dev to try it on loopback",
            )
            .or_usage();
        };
        Ok(Security::Tls(Box::new(Credentials {
            certificate_pem: userfile::read_text(certificate, MAX_PEM_BYTES).or_usage()?.into(),
            key_pem: userfile::read_text(key, MAX_PEM_BYTES).or_usage()?.into(),
            gateway_key: keys::read_public(gateway_key).or_usage()?,
            gateway_id: gateway_id.trim().into(),
            key_id: self.openshell_jwt_key_id.as_deref().map(|id| id.trim().into()),
        })))
    }
}

impl ReplayArgs {
    fn settings(self, production: bool) -> Result<Option<ValkeySettings>, Failure> {
        let cluster = !self.replay_redis_cluster_urls.is_empty();
        let urls: Vec<_> = self.replay_redis_url.into_iter().chain(self.replay_redis_cluster_urls).collect();
        for url in &urls {
            // No message repeats the URL, which holds a password.
            let url = Url::parse(url.trim())
                .map_err(|error| format!("the replay store's URL is not valid: {error}"))
                .or_usage()?;
            let protected = matches!(url.scheme(), "rediss" | "valkeys") && url.password().is_some();
            if production && !protected && !self.allow_plaintext_replay {
                let problem = "whoever can reach the replay store can make approvals reusable; \
                               use rediss:// with a password, or pass --allow-plaintext-replay";
                return Err(problem).or_usage();
            }
        }
        let ca_pem = self
            .replay_redis_ca
            .map(|path| userfile::read_text(&path, MAX_PEM_BYTES))
            .transpose()
            .or_usage()?;
        let settings = ValkeySettings {
            urls,
            cluster,
            key_prefix: self.replay_key_prefix,
            ca_pem: ca_pem.map(Vec::from),
        };
        Ok(Some(settings).filter(|settings| !settings.urls.is_empty()))
    }
}
