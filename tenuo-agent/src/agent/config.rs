//! The agent's configuration: one TOML file, in which every key is optional.

use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use super::config_line;
use crate::account::Account;
use crate::authority::policy::PolicySource;
use crate::confine::User;
use crate::fence::Mode;
use crate::middleware::{self, OptionError, Options};
use crate::openshell::cli::Cli;
use crate::proof::Strictness;
use crate::userfile::{self, FileError};
use crate::valkey::ValkeySettings;
use crate::{authority, discovery, keys};

pub const DEFAULT_PATH: &str = "/etc/tenuo-agent/config.toml";
/// The agent's own folder in the state folder.
pub(super) const OWN_DIR: &str = "agent";
const MAX_BYTES: u64 = 1 << 20;
/// In the range that neither Debian nor systemd hands out.
const SPARE_ID: u32 = 60_707;

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "tenuo-agent configuration")]
pub struct Config {
    /// Whether fences block, or only record. In `audit` mode no call needs a proof either.
    pub mode: Mode,
    /// What an `unknown` policy part of a proof does to a sandbox's calls.
    pub gate: Strictness,
    /// Where /live, /ready and /metrics are served.
    pub admin_listen: SocketAddr,
    /// The account that the middleware runs as. By default it is uid 60707, which has no account.
    pub user: Option<String>,
    /// How much disk the event files may take.
    pub events_budget_mib: NonZeroU64,
    pub discovery: discovery::Config,
    pub openshell: OpenShell,
    /// Serve the middleware. The keys are the flags of `tenuo-agent serve`.
    pub middleware: Option<Options>,
    /// Publish proofs for middleware that runs on other nodes.
    pub publish: Option<Publish>,
    /// The file that this came from.
    #[serde(skip)]
    pub path: Option<PathBuf>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            mode: Mode::default(),
            gate: Strictness::default(),
            admin_listen: middleware::DEFAULT_ADMIN_LISTEN,
            user: None,
            events_budget_mib: NonZeroU64::new(crate::audit::Log::DEFAULT_BUDGET >> 20)
                .unwrap_or(NonZeroU64::MIN),
            discovery: discovery::Config::default(),
            openshell: OpenShell::default(),
            middleware: None,
            publish: None,
            path: None,
        }
    }
}

/// Where the sandboxes' OpenShell policies come from.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct OpenShell {
    /// OpenShell's CLI.
    pub command: String,
    /// The account that the CLI runs as, with that account's gateway settings. By default it is the agent's own.
    pub user: Option<String>,
    /// Passed to the CLI as --gateway-endpoint.
    pub gateway_endpoint: Option<String>,
    /// Audit this file for every sandbox, and do not ask the CLI.
    pub policy_file: Option<PathBuf>,
    /// The middleware's name in the gateway's configuration.
    pub middleware_name: String,
    /// Looked up once, as the configuration is checked: a directory may be slow to answer.
    #[serde(skip)]
    account: std::sync::OnceLock<Option<Account>>,
}

impl Default for OpenShell {
    fn default() -> Self {
        Self {
            command: "openshell".into(),
            user: None,
            gateway_endpoint: None,
            policy_file: None,
            middleware_name: middleware::NAME.into(),
            account: <_>::default(),
        }
    }
}

impl OpenShell {
    pub fn cli(&self) -> Result<Cli, ConfigError> {
        let find = |name: &String| {
            let account = self.account.get_or_init(|| Account::find(name));
            account.clone().ok_or_else(|| ConfigError::CliUser(name.clone()))
        };
        let user = self.user.as_ref().map(find).transpose()?;
        Ok(Cli {
            program: self.command.clone().into(),
            gateway_endpoint: self.gateway_endpoint.clone(),
            user,
        })
    }
}

/// The Valkey or Redis that the middleware's replicas read.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Publish {
    /// As rediss://:PASSWORD@HOST:PORT. By default, TENUO_REPLAY_REDIS_URL.
    pub redis_url: Option<String>,
    /// Nodes of a cluster, in place of redis_url.
    pub redis_cluster_urls: Vec<String>,
    /// The store's certificate authority, in PEM, instead of the system's.
    pub redis_ca: Option<PathBuf>,
    /// The replicas' --replay-key-prefix.
    pub key_prefix: String,
    /// Accept a store without TLS or a password.
    pub allow_plaintext: bool,
    /// The replicas' trust policy, which says what is protected.
    pub policy: Option<PathBuf>,
    /// The public key, or its file, that must have signed it.
    pub policy_signing_key: Option<String>,
}

impl Default for Publish {
    fn default() -> Self {
        Self {
            redis_url: None,
            redis_cluster_urls: Vec::new(),
            redis_ca: None,
            key_prefix: authority::DEFAULT_KEY_PREFIX.into(),
            allow_plaintext: false,
            policy: None,
            policy_signing_key: None,
        }
    }
}

impl Publish {
    pub fn settings(&self) -> Result<ValkeySettings, ConfigError> {
        let from_environment =
            || std::env::var("TENUO_REPLAY_REDIS_URL").ok().filter(|_| self.redis_cluster_urls.is_empty());
        let (url, cluster) =
            (self.redis_url.clone().or_else(from_environment), self.redis_cluster_urls.clone());
        let settings = ValkeySettings::new(url, cluster, self.redis_ca.as_deref(), &self.key_prefix);
        let settings =
            settings.map_err(OptionError::from)?.ok_or(ConfigError::Rule("[publish] needs redis_url"))?;
        if !settings.is_protected() && !self.allow_plaintext {
            return Err(ConfigError::Rule(
                "[publish] needs rediss:// with a password, or allow_plaintext = true",
            ));
        }
        Ok(settings)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("{path} is not a valid configuration\n{message}")]
    Syntax { path: PathBuf, message: String },
    #[error("{path} cannot be used, at line {line}")]
    At { path: PathBuf, line: usize, source: Box<ConfigError> },
    #[error("user = {0:?} names no account; give the one that runs the gateway, or remove the line")]
    CliUser(String),
    #[error(
        "[middleware] cannot be used; its keys are named like these flags, as in tls_cert for --tls-cert"
    )]
    Middleware(#[from] OptionError),
    #[error(transparent)]
    Key(#[from] keys::KeyError),
    #[error(transparent)]
    Trust(#[from] authority::policy::PolicyError),
    #[error("user = {0:?} names no account other than root; make one, or remove the line")]
    User(String),
    #[error("{0}")]
    Rule(&'static str),
}

impl Config {
    /// Reads `path`, or else the default file if there is one.
    pub fn load(path: Option<&Path>) -> Result<Self, ConfigError> {
        let default = Some(Path::new(DEFAULT_PATH)).filter(|path| path.exists());
        let Some(path) = path.or(default) else { return Ok(Self::default()) };
        let path =
            std::path::absolute(path).map_err(|source| FileError::Read { path: path.into(), source })?;
        Self::parse(&path, &userfile::read_text(&path, MAX_BYTES)?)
    }

    /// The configuration that `text` is at the absolute `path`.
    pub fn parse(path: &Path, text: &str) -> Result<Self, ConfigError> {
        let mut config: Self = toml::from_str(text).map_err(|error| ConfigError::Syntax {
            path: path.into(),
            message: config_line::without_passwords(&error.to_string()),
        })?;
        config.anchor(userfile::folder_of(path));
        Ok(Self { path: Some(path.into()), ..config })
    }

    /// Reads every file that the configuration names, holds the trust policy against its floors, and changes nothing.
    pub fn check(&self, state_dir: &Path) -> Result<(), ConfigError> {
        self.middleware_user().map_err(self.at("user"))?;
        self.openshell.cli().map_err(self.at("openshell"))?;
        self.publish.as_ref().map(Publish::settings).transpose().map_err(self.at("publish"))?;
        self.check_trust(state_dir).map_err(self.at(if self.middleware.is_some() {
            "middleware"
        } else {
            "publish"
        }))
    }

    /// Adds the line to an error about the top-level `key`.
    fn at(&self, key: &'static str) -> impl FnOnce(ConfigError) -> ConfigError {
        move |error| {
            let place = self.path.clone().and_then(|path| {
                let (text, complaint) =
                    (userfile::read_text(&path, MAX_BYTES).ok()?, crate::text::error_chain(&error));
                Some((config_line::find(&path, &text, key, &complaint.0)?, path))
            });
            match place {
                Some((line, path)) => ConfigError::At { path, line, source: error.into() },
                None => error,
            }
        }
    }

    fn check_trust(&self, state_dir: &Path) -> Result<(), ConfigError> {
        let Some((source, sees_results)) = self.enforced_trust()? else { return Ok(()) };
        // Anyone may check a configuration, and only root can read the floors.
        let floors = state_dir.join(OWN_DIR);
        match std::fs::read_dir(&floors) {
            Ok(_) => Ok(source.check_start(&floors, sees_results)?),
            Err(_) => Ok(source.read(sees_results).map(drop)?),
        }
    }

    /// The trust policy under the middleware's own rules, and whether that sees results.
    pub(super) fn enforced_trust(&self) -> Result<Option<(PolicySource, bool)>, ConfigError> {
        let Some(options) = self.middleware.clone() else { return Ok(self.trust()?.map(|it| (it, true))) };
        let mut settings = options.config(Path::new(""))?.authority;
        // Only polling notices a folder that is replaced.
        settings.policy.reload = settings.policy.reload.min(PolicySource::RELOAD);
        Ok(Some((settings.policy, settings.evaluate_results)))
    }

    /// The trust policy, which says which servers are protected.
    pub fn trust(&self) -> Result<Option<PolicySource>, ConfigError> {
        let local = self.middleware.as_ref().map(|it| (&it.policy, &it.policy_signing_key));
        let remote = self.publish.as_ref().map(|it| (&it.policy, &it.policy_signing_key));
        let Some((Some(path), key)) = local.or(remote) else { return Ok(None) };
        let signing_key = key.as_deref().map(keys::public_argument).transpose()?;
        // Refusing what it must not enforce is the middleware's job.
        Ok(Some(PolicySource { signing_key, allow_reusable_approvals: true, ..PolicySource::new(path) }))
    }

    pub fn middleware_user(&self) -> Result<User, ConfigError> {
        let Some(name) = &self.user else { return Ok(User { uid: SPARE_ID, gid: SPARE_ID }) };
        let account = Account::find(name).filter(|it| !it.uid.is_root());
        account
            .map(|it| User { uid: it.uid.as_raw(), gid: it.gid.as_raw() })
            .ok_or(ConfigError::User(name.clone()))
    }

    /// Makes relative paths start at the configuration's folder.
    fn anchor(&mut self, dir: &Path) {
        let (mut paths, mut keys) =
            (vec![&mut self.openshell.policy_file, &mut self.discovery.kubernetes.kubeconfig], Vec::new());
        if let Some(it) = &mut self.middleware {
            paths.extend([
                &mut it.policy,
                &mut it.tls_cert,
                &mut it.tls_key,
                &mut it.openshell_jwt_public_key,
            ]);
            paths.extend([&mut it.receipt_key, &mut it.receipt_log, &mut it.replay_redis_ca]);
            keys.push(&mut it.policy_signing_key);
        }
        if let Some(it) = &mut self.publish {
            paths.extend([&mut it.redis_ca, &mut it.policy]);
            keys.push(&mut it.policy_signing_key);
        }
        paths.into_iter().flatten().for_each(|path| *path = dir.join(&path));
        for key in keys.into_iter().flatten().filter(|key| keys::parse_public(key).is_err()) {
            *key = dir.join(key.trim()).to_string_lossy().into();
        }
    }
}
