//! What an operator sets: the flags of `serve`, which are also the keys of the agent's `[middleware]`.

use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroU64};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Parser;
use clap::builder::BoolishValueParser;
use rustls::pki_types::UnixTime;

use super::tls::{self, BadIdentity};
use super::{Config, Credentials, Security, ServeError, default_audience};
use crate::authority::{self, Settings};
use crate::keys::{self, KeyError};
use crate::userfile::{self, FileError};
use crate::valkey::{InvalidStore, ValkeySettings};

const MAX_PEM_BYTES: u64 = 1 << 20;

#[derive(Clone, Parser, serde::Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Middleware")]
pub struct Options {
    /// The trust policy, which is reloaded when it changes
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// Where OpenShell reaches the middleware
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:50051")]
    pub listen: SocketAddr,
    /// Also see responses, to sign for results and limit their size (OpenShell 0.1.x)
    #[arg(long, env = "TENUO_EVALUATE_RESULTS", value_parser = BoolishValueParser::new())]
    pub evaluate_results: bool,
    /// The rate limit of each sandbox; 0 for none
    #[arg(long, value_name = "N", default_value_t = authority::DEFAULT_CALLS_PER_SEC)]
    pub max_calls_per_sec: u32,
    /// Use no TLS and check no caller; on loopback only
    #[arg(long, conflicts_with_all = ["tls_cert", "tls_key", "openshell_jwt_public_key", "openshell_gateway_id", "openshell_jwt_key_id"], help_heading = "Callers")]
    pub insecure_dev: bool,
    /// The middleware's certificate chain, in PEM
    #[arg(long, value_name = "FILE", help_heading = "Callers")]
    pub tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", help_heading = "Callers")]
    pub tls_key: Option<PathBuf>,
    /// The gateway's jwt/public.pem
    #[arg(long, value_name = "FILE", help_heading = "Callers")]
    pub openshell_jwt_public_key: Option<PathBuf>,
    /// The gateway's id, which is "openshell" unless its configuration sets one
    #[arg(long, value_name = "ID", help_heading = "Callers")]
    pub openshell_gateway_id: Option<String>,
    /// Accept only tokens with this kid
    #[arg(long, value_name = "KID", help_heading = "Callers")]
    pub openshell_jwt_key_id: Option<String>,
    /// The audience in the middleware's registration
    #[arg(long, default_value_t = default_audience(), help_heading = "Callers")]
    pub audience: String,
    /// The public key, or its file, that must have signed the policy
    #[arg(
        long,
        value_name = "KEY",
        env = "TENUO_POLICY_SIGNING_KEY",
        conflicts_with = "allow_unsigned_policy",
        help_heading = "Policy"
    )]
    pub policy_signing_key: Option<String>,
    /// Take the policy without a signature
    #[arg(long, help_heading = "Policy")]
    pub allow_unsigned_policy: bool,
    /// Accept a policy that turns approval_replay_protection off
    #[arg(long, help_heading = "Policy")]
    pub allow_reusable_approvals: bool,
    /// How often to read the policy, besides when it is seen to change
    #[arg(long, value_name = "SECS", default_value = "5", help_heading = "Policy")]
    pub policy_reload_secs: NonZeroU64,
    /// Report not ready once the policy has failed to load for this long
    #[arg(long, value_name = "SECS", default_value = "30", help_heading = "Policy")]
    pub policy_max_stale_secs: NonZeroU64,
    /// The key that signs receipts, made if it is missing [default: middleware/receipt.key in the state folder]
    #[arg(long, value_name = "FILE", help_heading = "Receipts")]
    pub receipt_key: Option<PathBuf>,
    /// The receipt log [default: receipts/receipts.jsonl in the state folder]
    #[arg(long, value_name = "FILE", help_heading = "Receipts")]
    pub receipt_log: Option<PathBuf>,
    /// What each sandbox's allowed calls, with their results and approvals, may store in a day; 0 for no limit
    #[arg(long, value_name = "MIB", default_value_t = crate::receipts::DEFAULT_MIB_PER_DAY, help_heading = "Receipts")]
    pub receipt_mib_per_day: u64,
    /// Accepted for tenuo-openshell's sake; receipts are always required
    #[arg(long, help_heading = "Receipts")]
    pub require_receipts: bool,
    /// A Valkey or Redis server, as rediss://:PASSWORD@HOST:PORT
    #[arg(
        long,
        value_name = "URL",
        env = "TENUO_REPLAY_REDIS_URL",
        hide_env_values = true,
        help_heading = "Replay state shared by replicas"
    )]
    // The schema must not show the environment's value, which holds a password.
    #[schemars(extend("default" = null))]
    pub replay_redis_url: Option<String>,
    /// Nodes of a cluster, separated by commas
    #[arg(long, value_name = "URLS", env = "TENUO_REPLAY_REDIS_CLUSTER_URLS", hide_env_values = true)]
    #[arg(
        value_delimiter = ',',
        conflicts_with = "replay_redis_url",
        help_heading = "Replay state shared by replicas"
    )]
    #[schemars(extend("default" = []))]
    pub replay_redis_cluster_urls: Vec<String>,
    /// The store's certificate authority, in PEM, instead of the system's
    #[arg(long, value_name = "FILE", help_heading = "Replay state shared by replicas")]
    pub replay_redis_ca: Option<PathBuf>,
    /// Shared by the replicas of one deployment, and by no other
    #[arg(long, value_name = "PREFIX", default_value = authority::DEFAULT_KEY_PREFIX, help_heading = "Replay state shared by replicas")]
    pub replay_key_prefix: String,
    /// Accept a store without TLS or a password
    #[arg(long, help_heading = "Replay state shared by replicas")]
    pub allow_plaintext_replay: bool,
    /// Accepted for tenuo-openshell's sake; without a shared store, replay state is kept on disk
    #[arg(long, help_heading = "Replay state shared by replicas")]
    pub allow_in_memory_replay: bool,
}

/// As with no flags, so the environment's variables count.
impl Default for Options {
    fn default() -> Self {
        Self::parse_from(["serve"])
    }
}

#[derive(Debug, thiserror::Error)]
pub enum OptionError {
    #[error("{0}")]
    Rule(&'static str),
    #[error(transparent)]
    Listen(#[from] ServeError),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Key(#[from] KeyError),
    #[error(transparent)]
    Store(#[from] InvalidStore),
    #[error(
        "{0} is not PEM; if it is DER, convert it with `openssl x509` or `openssl pkey`, and `-inform der`"
    )]
    NotPem(PathBuf),
    #[error("cannot use the TLS certificate {certificate} with the key {key}")]
    Identity { certificate: PathBuf, key: PathBuf, source: BadIdentity },
}

impl Options {
    /// Checks the options against each other, and reads the files that they name.
    pub fn config(self, state_dir: &Path) -> Result<Config, OptionError> {
        let production = !self.insecure_dev;
        let policy = self.policy.clone().ok_or(OptionError::Rule("give the trust policy with --policy"))?;
        let security = self.security()?;
        if production && self.policy_signing_key.is_none() && !self.allow_unsigned_policy {
            return Err(OptionError::Rule(
                "whoever can write the policy chooses the issuers; give --policy-signing-key, or --allow-unsigned-policy",
            ));
        }
        let mut settings = Settings::new(policy, state_dir);
        settings.policy.signing_key =
            self.policy_signing_key.as_deref().map(keys::public_argument).transpose()?;
        settings.policy.allow_reusable_approvals = self.allow_reusable_approvals || !production;
        settings.policy.reload = Duration::from_secs(self.policy_reload_secs.get());
        let max_stale = Duration::from_secs(self.policy_max_stale_secs.get());
        settings.policy.max_stale =
            max_stale.max(settings.policy.reload.saturating_add(Duration::from_secs(1)));
        settings.receipt_key = self.receipt_key.unwrap_or(settings.receipt_key);
        settings.receipt_log = self.receipt_log.unwrap_or(settings.receipt_log);
        settings.evaluate_results = self.evaluate_results;
        settings.calls_per_sec = NonZeroU32::new(self.max_calls_per_sec);
        settings.receipt_bytes_per_day = NonZeroU64::new(self.receipt_mib_per_day.saturating_mul(1 << 20));
        let (url, cluster) = (self.replay_redis_url, self.replay_redis_cluster_urls);
        settings.valkey =
            ValkeySettings::new(url, cluster, self.replay_redis_ca.as_deref(), &self.replay_key_prefix)?;
        if production
            && !self.allow_plaintext_replay
            && settings.valkey.as_ref().is_some_and(|it| !it.is_protected())
        {
            return Err(OptionError::Rule(
                "whoever can reach the replay store can make approvals reusable; \
                 use rediss:// with a password, or pass --allow-plaintext-replay",
            ));
        }
        Ok(Config { authority: settings, security, audience: self.audience })
    }

    /// Why callers would refuse the certificate today, if they would. [`Self::config`] finds any other fault.
    pub fn certificate_problem(&self) -> Option<String> {
        let Ok(Security::Tls(credentials)) = self.security() else { return None };
        let identity = tls::Identity::new(&credentials.certificate_pem, &credentials.key_pem).ok()?;
        identity.check_dates(UnixTime::now()).err()
    }

    fn security(&self) -> Result<Security, OptionError> {
        match (
            self.insecure_dev,
            &self.tls_cert,
            &self.tls_key,
            &self.openshell_jwt_public_key,
            &self.openshell_gateway_id,
        ) {
            (true, ..) if !self.listen.ip().to_canonical().is_loopback() => {
                Err(ServeError::NotLoopback(self.listen).into())
            }
            (true, None, None, None, None) => Ok(Security::InsecureDev),
            (false, Some(certificate), Some(key), Some(gateway_key), Some(gateway_id)) => {
                let (certificate_pem, key_pem) = (read_pem(certificate)?, read_pem(key)?);
                // Tried before the server starts, so that a reload with a bad pair is refused.
                if let Err(source) = tls::Identity::new(&certificate_pem, &key_pem) {
                    return Err(OptionError::Identity {
                        certificate: certificate.clone(),
                        key: key.clone(),
                        source,
                    });
                }
                Ok(Security::Tls(Box::new(Credentials {
                    certificate_pem,
                    key_pem,
                    gateway_key: keys::read_public(gateway_key)?,
                    gateway_id: gateway_id.trim().into(),
                    key_id: self.openshell_jwt_key_id.as_deref().map(|id| id.trim().into()),
                })))
            }
            _ => Err(OptionError::Rule(
                "give all of --tls-cert, --tls-key, --openshell-jwt-public-key and --openshell-gateway-id, \
                 or --insecure-dev to try it on loopback",
            )),
        }
    }
}

fn read_pem(path: &Path) -> Result<Vec<u8>, OptionError> {
    match userfile::read_text(path, MAX_PEM_BYTES) {
        Err(FileError::NotText { path }) => Err(OptionError::NotPem(path)),
        text => Ok(text?.into()),
    }
}
