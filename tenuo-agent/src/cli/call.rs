//! `call`

use std::net::SocketAddr;
use std::time::Duration;

use super::exit::{Failure, OrExit, Outcome, Status};
use super::holder::FileArgs;
use super::input;
use super::output::{self, Output};
use super::remote::RemoteArgs;
use crate::holder::call::{self, Call, Report};
use crate::holder::{self, Check, Holder, Upstream};

const AUTHORIZATION: &str = "TENUO_MCP_AUTHORIZATION";

#[derive(clap::Args)]
pub struct Args {
    tool: String,
    /// Arguments as name=value. A value that is JSON, like 3, true or ["a"], keeps its type
    #[arg(value_name = "NAME=VALUE")]
    arguments: Vec<String>,
    /// Make the call from inside this sandbox: an OpenShell name, or an embedded one's id
    #[arg(long, value_name = "NAME", conflicts_with_all = ["warrant_file", "approvals_dir", "key"])]
    sandbox: Option<String>,
    /// The MCP server. Without one, the call goes to the signing proxy
    #[arg(long, value_name = "URL", env = "TENUO_MCP_UPSTREAM")]
    mcp_url: Option<Upstream>,
    /// The Authorization header, such as "Bearer $TOKEN" with a credential's placeholder [default:
    /// $TENUO_MCP_AUTHORIZATION where the call is made, so a sandbox never gets the host's]
    #[arg(long, value_name = "VALUE")]
    authorization: Option<http::HeaderValue>,
    /// Go through the signing proxy, as an MCP client would, although the server is known
    #[arg(long, group = "how")]
    via_proxy: bool,
    /// Send no warrant, to see the middleware refuse
    #[arg(long, group = "how")]
    unsigned: bool,
    /// Sign even what the warrant does not allow, with no approvals, to see the middleware decide
    #[arg(long, group = "how")]
    no_local_check: bool,
    /// Like --no-local-check, and attach the approvals that the last approved call used
    #[arg(long, group = "how")]
    resend_approvals: bool,
    /// The signing proxy's address
    #[arg(long, value_name = "IP:PORT", env = "TENUO_PROXY_LISTEN", default_value_t = holder::DEFAULT_LISTEN)]
    proxy: SocketAddr,
    /// How long to wait for the answer: seconds, or a span like 2m
    #[arg(long, default_value = "60", value_parser = input::lifetime)]
    timeout: Duration,
    /// Print only the JSON-RPC response
    #[arg(long, conflicts_with = "format")]
    json: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    files: FileArgs,
    #[command(flatten)]
    remote: RemoteArgs,
}

pub fn run(args: Args) -> Outcome {
    let call = Call::new(&args.tool, &args.arguments).or_usage()?;
    super::block_on(async {
        let report = match &args.sandbox {
            Some(name) => args.remote.reach(name).call(&args.for_sandbox(), args.timeout).await?,
            None => args.send(&call.with_authorization(args.authorization()?)).await?,
        };
        match report.response.as_ref().filter(|_| args.json) {
            Some(response) => output::line(crate::text::PrintableJson(response.get()))?,
            None => args.output.print(&report)?,
        }
        Ok(match report.outcome {
            call::Outcome::Allowed => Status::Yes,
            call::Outcome::Denied | call::Outcome::Held | call::Outcome::Failed => Status::No,
            call::Outcome::Unknown => Status::Unknown,
        })
    })
}

impl Args {
    fn authorization(&self) -> Result<Option<http::HeaderValue>, Failure> {
        match std::env::var_os(AUTHORIZATION).filter(|_| self.authorization.is_none()) {
            Some(value) => (http::HeaderValue::from_bytes(value.as_encoded_bytes()).map(Some))
                .map_err(|_| {
                    format!("{AUTHORIZATION} holds a line break or another control character; remove it")
                })
                .or_usage(),
            None => Ok(self.authorization.clone()),
        }
    }

    async fn send(&self, call: &Call) -> Result<Report, Failure> {
        let check = match (self.no_local_check, self.resend_approvals) {
            (true, _) => Check::None,
            (_, true) => Check::ResendApprovals,
            _ => Check::Local,
        };
        let (upstream, signer) = match self.mcp_url.clone().filter(|_| !self.via_proxy) {
            Some(server) if self.unsigned => (server, None),
            Some(server) => (server, Some((Holder::create(self.files.locate()?).or_usage()?, check))),
            None if self.unsigned || check != Check::Local => {
                return Err("this call goes past the signing proxy; name the server with --mcp-url")
                    .or_usage();
            }
            None => (format!("http://{}/mcp", self.proxy).parse().or_usage()?, None),
        };
        call.send(upstream, signer, self.timeout).await.or_unknown()
    }

    /// The same call's arguments, for this program inside the sandbox.
    fn for_sandbox(&self) -> Vec<String> {
        let flags = [
            ("--via-proxy", self.via_proxy),
            ("--unsigned", self.unsigned),
            ("--no-local-check", self.no_local_check),
            ("--resend-approvals", self.resend_approvals),
        ];
        let mut words: Vec<_> =
            flags.iter().filter(|(_, set)| *set).map(|(flag, _)| flag.to_string()).collect();
        words.extend(self.mcp_url.iter().map(|url| format!("--mcp-url={}", url.as_str())));
        let authorization = self.authorization.iter().filter_map(|value| value.to_str().ok());
        words.extend(authorization.map(|value| format!("--authorization={value}")));
        words.extend((self.proxy != holder::DEFAULT_LISTEN).then(|| format!("--proxy={}", self.proxy)));
        words.extend([format!("--timeout={}", self.timeout.as_secs()), "--".into(), self.tool.clone()]);
        words.extend(self.arguments.iter().cloned());
        words
    }
}
