//! A middleware of the sandbox's own, for a warrant on a host that runs no other.

use std::error::Error;
use std::fs::{self, DirBuilder};
use std::io::Read;
use std::net::{Ipv4Addr, TcpListener};
use std::num::NonZeroU64;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown, chroot};
use std::path::Path;

use tenuo::PublicKey;
use url::Url;

use super::error::{Result, SandboxError, Step};
use super::keeper::Sandbox;
use super::link::Link;
use super::spec::Registration;
use super::tether::Tether;
use crate::authority::Settings;
use crate::authority::policy::edit::Editor;
use crate::authority::policy::{ANY, Destination, Name};
use crate::confine::{Access, Confinement, Grant, Profile, User};
use crate::middleware::{self, Config, Credentials, Gateway, Security, Server};
use crate::openshell::policy::{Policy, Protocol};
use crate::sandbox_id::SandboxId;

/// In the sandbox's folder, which the middleware can read.
const TRUST_POLICY: &str = "trust.json";
/// Beside it, and the only one that the middleware can write.
const STORE: &str = "middleware";

/// Whose warrants count, and where.
pub struct Trust {
    pub root: PublicKey,
    pub server: Url,
    pub idempotent: Vec<Name>,
    pub max_lifetime_secs: NonZeroU64,
}

/// An address and a certificate, so that a sandbox can be pointed at the middleware before it runs.
pub struct Verifier {
    listener: TcpListener,
    credentials: Credentials,
    ca_pem: String,
}

/// The MCP server that a policy puts behind the middleware. `chosen` settles which, and its scheme.
pub fn protected_server(policy: &Policy, chosen: Option<Url>) -> Result<Url> {
    let protects = |host: &str| {
        let chain = policy.middlewares_for(host.trim_matches(['[', ']']));
        chain.iter().any(|(_, entry)| entry.middleware == middleware::NAME && entry.fails_closed())
    };
    let mcp = policy
        .endpoints()
        .map(|(_, _, endpoint)| endpoint)
        .filter(|endpoint| endpoint.protocol == Protocol::Mcp);
    let listed = mcp.flat_map(|endpoint| {
        let host = endpoint.host.as_ref().filter(|host| !host.is_wildcard() && !endpoint.path.contains('*'));
        let path = if endpoint.path.is_empty() { "/mcp" } else { &endpoint.path };
        let url = move |&port| {
            format!("{}://{}:{port}{path}", if port == 80 { "http" } else { "https" }, host?).parse().ok()
        };
        endpoint.ports().iter().filter_map(url)
    });
    let mut servers: Vec<Url> = chosen.map_or_else(|| listed.collect(), |url| vec![url]);
    servers.retain(|url| url.host_str().is_some_and(protects));
    servers.dedup();
    match <[Url; 1]>::try_from(servers) {
        Ok([server]) => Ok(server),
        Err(none) if none.is_empty() => Err(SandboxError::Config(format!(
            "nothing would check the warrant: the policy needs a `protocol: mcp` endpoint whose host is in a fail_closed \
             `network_middlewares` entry for {}. `tenuo-agent register --only sandbox` prints one",
            middleware::NAME
        ))),
        Err(_) => Err(SandboxError::Config(
            "the policy protects several MCP servers; choose one with --mcp-url".into(),
        )),
    }
}

impl Verifier {
    /// It will accept the tokens of this gateway.
    pub fn bind(gateway_id: &str) -> Result<Self> {
        let gateway = Gateway::new(&["127.0.0.1"]).map_err(failed)?;
        Ok(Self {
            listener: TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).step("listen on loopback")?,
            credentials: Credentials {
                gateway_id: gateway_id.into(),
                key_id: None,
                ..gateway.credentials().clone()
            },
            ca_pem: gateway.ca_pem().into(),
        })
    }

    pub fn ca_pem(&self) -> &str {
        &self.ca_pem
    }

    pub fn registration(&self) -> Result<Registration> {
        format!(
            "{}=https://{}",
            middleware::NAME,
            self.listener.local_addr().step("find the middleware's port")?
        )
        .parse()
    }

    /// Serves, confined, until the result is dropped. Its receipts stay in `exec/ID` of the state folder.
    pub fn start(self, state_dir: &Path, sandbox: &Sandbox, trust: Trust) -> Result<Tether> {
        let gateway_key =
            sandbox.gateway_key().ok_or_else(|| failed("the sandbox signs no tokens".into()))?;
        let credentials = Credentials { gateway_key: gateway_key.clone(), ..self.credentials };
        let folder = prepare(state_dir, &sandbox.running().id, trust).map_err(failed)?;
        let listener = self.listener.try_clone().step("pass the listener on")?;
        let mut tether = Tether::start("middleware", &[listener.as_fd()], |parent| {
            // The folders above are closed to its user, so this one becomes its root.
            let grants = vec![Grant::new(".", Access::Read), Grant::new(STORE, Access::Write)];
            chroot(&folder)
                .and_then(|()| std::env::set_current_dir("/"))
                .step("enter the middleware's folder")?;
            crate::sys::environment::erase();
            Confinement { user: User::NOBODY, grants, profile: Profile::Service }
                .apply()
                .step("confine the middleware")?;
            serve(credentials, &listener, parent).map_err(failed)
        })?;
        tether.started::<()>()?;
        Ok(tether)
    }
}

type Failure = Box<dyn Error + Send + Sync>;

fn prepare(state_dir: &Path, id: &SandboxId, trust: Trust) -> Result<std::path::PathBuf, Failure> {
    let folder = state_dir.join("exec").join(id.as_str());
    DirBuilder::new().recursive(true).mode(0o700).create(folder.join(STORE))?;
    fs::set_permissions(&folder, PermissionsExt::from_mode(0o755))?;
    chown(folder.join(STORE), Some(User::NOBODY.uid), Some(User::NOBODY.gid))?;
    // An earlier run under this id leaves its revocations in force, and nothing else.
    let mut editor = Editor::open_or_start(&folder.join(TRUST_POLICY))?;
    editor.document.sandboxes.clear();
    editor.document.max_warrant_lifetime_secs = trust.max_lifetime_secs;
    let destination = Destination::from_url(&trust.server, [ANY.parse()?].into())?;
    editor.add(id.clone(), &[trust.root], destination).idempotent_tools.extend(trust.idempotent);
    editor.save(None)?;
    Ok(folder)
}

fn serve(credentials: Credentials, listener: &TcpListener, parent: &Link) -> Result<(), Failure> {
    let config = Config {
        authority: Settings::new(TRUST_POLICY, STORE),
        security: Security::Tls(credentials.into()),
        audience: middleware::default_audience(),
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let server = Server::open(config).await?;
        listener.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(listener.try_clone()?)?;
        parent.send(&Result::<()>::Ok(()))?;
        let parent = parent.descriptor();
        let orphaned = tokio::task::spawn_blocking(move || (&*parent).read(&mut [0]));
        Ok(server.serve(listener, None, async { drop(orphaned.await) }).await?)
    })
}

fn failed(error: Failure) -> SandboxError {
    SandboxError::Host(format!(
        "cannot run the sandbox's middleware: {}",
        crate::text::error_chain(&*error).0
    ))
}
