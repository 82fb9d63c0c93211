//! Works out what a host lacks to run the agent as a service.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use serde_json::json;
use url::Host;

use super::step::service;
use super::{Error, HOST_NAME, SERVICE, Step, UNIT, credentials, etc, hosts};
use crate::account::Account;
use crate::agent::config::{Config, DEFAULT_PATH};
use crate::middleware;
use crate::userfile::FileError;

/// Where the packages put the program, and where a program from anywhere else is copied to.
const PROGRAMS: [&str; 2] = ["/usr/bin/tenuo-agent", "/usr/local/bin/tenuo-agent"];

/// What is `None` comes from the configuration, if there is one already.
pub struct Request {
    pub host: Host,
    pub listen: Option<SocketAddr>,
    pub gateway_id: Option<String>,
    pub gateway_user: Option<String>,
    pub gateway_key: Option<PathBuf>,
}

pub struct Installation {
    pub steps: Vec<Step>,
    /// As it will be after the steps.
    pub config: Config,
    pub ca: PathBuf,
    /// The signing key, public key and key id that the gateway must take, unless it has its own.
    pub gateway_jwt: Option<[PathBuf; 3]>,
}

pub fn install(request: &Request) -> Result<Installation, Error> {
    super::require_default_places()?;
    if !Path::new("/run/systemd/system").is_dir() {
        let problem = "systemd is not running here; have this host's service manager start `tenuo-agent run`";
        return Err(Error::NotReady(problem.into()));
    }
    let (config, first_config) = configuration(request)?;
    let account = account(config.openshell.user.as_deref().unwrap_or("root"))?;
    let is_active = service("is-active");

    let (mut steps, mut gateway_jwt) = (Vec::new(), None);
    if let Some(options) = &config.middleware {
        if !is_active {
            middleware::bind(options.listen, "--listen")
                .map_err(|error| Error::NotReady(error.to_string()))?;
        }
        let host = request.host.to_string();
        steps.extend(credentials::operator());
        steps.extend(credentials::tls(host.trim_matches(['[', ']']))?);
        let (gateway, is_ours) = credentials::gateway(request.gateway_key.as_deref(), &account)?;
        steps.extend(gateway);
        let files = [credentials::GATEWAY_SECRET, credentials::GATEWAY_PUBLIC, credentials::GATEWAY_KEY_ID];
        gateway_jwt = is_ours.then(|| files.map(etc));
    }
    steps.extend(first_config);
    let (program, copy) = program()?;
    steps.extend(copy);
    let unit = include_str!("tenuo-agent.service")
        .replace("@PROGRAM@", program)
        .replace("@GATEWAY_UID@", &account.uid.to_string());
    let is_unit_current = holds(UNIT, unit.as_bytes());
    let must_start = !steps.is_empty() || !is_unit_current || !is_active;

    steps.extend(must_start.then_some(Step::CheckConfig));
    if config.middleware.is_some() && request.host == Host::Domain(HOST_NAME) {
        steps.extend(hosts::add()?);
    }
    if !is_unit_current {
        steps.extend([Step::public(UNIT.into(), unit), Step::Systemctl(&["daemon-reload"])]);
    }
    steps.extend((!service("is-enabled")).then_some(Step::Systemctl(&["enable", SERVICE])));
    steps.extend(must_start.then_some(Step::Systemctl(&["restart", SERVICE])));
    Ok(Installation { steps, config, ca: etc(credentials::CA), gateway_jwt })
}

/// Once written, the file is the operator's.
fn configuration(request: &Request) -> Result<(Config, Option<Step>), Error> {
    let path = Path::new(DEFAULT_PATH);
    if !path.exists() {
        let invoker = || std::env::var("SUDO_USER").ok();
        let user = account(&request.gateway_user.clone().or_else(invoker).unwrap_or("root".into()))?.name;
        let text = format!(
            include_str!("config.toml.in"),
            user = json!(user),
            listen = request.listen.unwrap_or((Ipv4Addr::UNSPECIFIED, 50051).into()),
            gateway_id = json!(request.gateway_id.as_deref().unwrap_or("openshell")),
        );
        return Ok((Config::parse(path, &text)?, Some(Step::public(path.into(), text))));
    }
    let config = Config::load(Some(path))?;
    let options = config.middleware.as_ref();
    let id = options.and_then(|it| it.openshell_gateway_id.clone());
    let user = config.openshell.user.clone().or(Some("root".into()));
    let flags = [
        ("--listen", request.listen.map(|it| it.to_string()), options.map(|it| it.listen.to_string())),
        ("--gateway-id", request.gateway_id.clone(), id),
        ("--gateway-user", request.gateway_user.clone(), user),
    ];
    match flags.iter().find(|(_, given, kept)| given.is_some() && given != kept) {
        Some((flag, ..)) => Err(Error::Usage(format!(
            "{flag} differs from {DEFAULT_PATH}, which is never rewritten; edit or delete that file"
        ))),
        None => Ok((config, None)),
    }
}

fn account(name: &str) -> Result<Account, Error> {
    let unknown =
        || Error::Usage(format!("there is no account {name:?}; name the gateway's with --gateway-user"));
    Account::find(name).ok_or_else(unknown)
}

/// The service must not run a file that a user can change, such as one in `~/.cargo/bin`.
fn program() -> Result<(&'static str, Option<Step>), Error> {
    let running = Path::new("/proc/self/exe");
    let contents = fs::read(running).map_err(|source| FileError::Read { path: running.into(), source })?;
    Ok(match PROGRAMS.into_iter().find(|path| holds(path, &contents)) {
        Some(path) => (path, None),
        None => {
            (PROGRAMS[1], Some(Step::Write { path: PROGRAMS[1].into(), contents, mode: 0o755, owner: None }))
        }
    })
}

/// Whether `path` is a file, and no link, with these contents.
fn holds(path: &str, contents: &[u8]) -> bool {
    !Path::new(path).is_symlink() && fs::read(path).is_ok_and(|found| found == contents)
}
