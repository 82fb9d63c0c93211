//! `holder …`: the commands that run inside a sandbox.

use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde_json::json;
use tenuo::PublicKey;
use tokio::signal::unix::{SignalKind, signal};

use super::exit::{Failure, OrExit, Outcome, Status};
use super::grant::{NarrowingArgs, mint_status};
use super::input;
use super::keygen::Generated;
use super::output::{self, Format, Output};
use super::warrant::{Inspection, Minted};
use crate::holder::{
    self, ApprovalError, Approvals, Check, Files, Holder, Proxy, Refusal, Upstream, WarrantError,
};
use crate::keys;
use crate::text::PrintableJson;
use crate::text::error_chain;
use crate::warrant::Chain;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    files: FileArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make the holder's key if there is none, and print its public key
    Keygen(Output),
    /// Check a warrant against the holder's key, and install it
    InstallWarrant(Token),
    /// Check an approval, and keep it for the call that it allows
    InstallApproval(Token),
    /// Show the installed warrant
    Status(Output),
    /// List the calls that wait for approval
    Pending {
        /// Print their records on one line, for `approve --pending`
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        output: Output,
    },
    /// Sign a narrower warrant for another key, and print its chain
    Delegate {
        /// The child's public key, or its file
        #[arg(long, value_name = "KEY", value_parser = input::public_key)]
        child_pub: PublicKey,
        #[command(flatten)]
        narrowing: NarrowingArgs,
        #[command(flatten)]
        output: Output,
    },
    /// Sign the JSON-RPC message on stdin, or print the error that refuses it
    Sign,
    /// Serve an MCP endpoint on loopback that signs each tools/call and forwards it
    Proxy {
        /// The MCP server, such as https://mcp.internal/mcp
        #[arg(long, value_name = "URL", env = "TENUO_MCP_UPSTREAM")]
        upstream: Upstream,
        /// A loopback address
        #[arg(long, value_name = "IP:PORT", env = "TENUO_PROXY_LISTEN", default_value_t = holder::DEFAULT_LISTEN)]
        listen: SocketAddr,
    },
}

#[derive(clap::Args)]
struct Token {
    /// The encoded form, its file, or - for stdin
    #[arg(allow_hyphen_values = true)]
    token: String,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The holder's files")]
pub struct FileArgs {
    /// The holder's secret key [default: ~/.tenuo/holder.key]
    #[arg(long, global = true, value_name = "FILE", env = "TENUO_HOLDER_KEY_FILE")]
    key: Option<PathBuf>,
    /// The warrant's file, read for each call [default: ~/.tenuo/warrant]
    #[arg(long, global = true, value_name = "FILE", env = "TENUO_WARRANT_FILE")]
    warrant_file: Option<PathBuf>,
    /// An encoded warrant to use instead of the file
    #[arg(long, global = true, env = "TENUO_WARRANT", hide_env_values = true, allow_hyphen_values = true)]
    warrant: Option<String>,
    /// Waiting calls and their approvals [default: ~/.tenuo/approvals]
    #[arg(long, global = true, value_name = "DIR", env = "TENUO_APPROVALS_DIR")]
    approvals_dir: Option<PathBuf>,
}

impl FileArgs {
    /// In an image with no home, the other files go beside the one that is named.
    pub fn locate(&self) -> Result<Files, Failure> {
        let home = std::env::var_os("HOME")
            .filter(|home| !home.is_empty())
            .map(|home| Path::new(&home).join(".tenuo"));
        let beside = || Some(self.key.as_ref().or(self.approvals_dir.as_ref())?.parent()?.into());
        let usual =
            Files::in_dir(&home.or_else(beside).ok_or("HOME is not set; set it, or give --key").or_usage()?);
        Ok(Files {
            key: self.key.clone().unwrap_or(usual.key),
            warrant: self.warrant_file.clone().unwrap_or(usual.warrant),
            inline_warrant: self.warrant.clone().filter(|warrant| !warrant.trim().is_empty()),
            approvals: self.approvals_dir.clone().unwrap_or(usual.approvals),
        })
    }
}

pub fn run(args: Args) -> Outcome {
    let files = args.files.locate()?;
    match args.command {
        Command::Keygen(output) => {
            let public_key = keys::to_hex(&Holder::create(files).or_usage()?.public_key());
            output.print(&Generated { public_key }).map(|()| Status::Yes)
        }
        Command::InstallWarrant(args) => install_warrant(files, &args),
        Command::InstallApproval(args) => install_approval(&files, &args),
        Command::Status(output) => Inspection::of(&*open(files)?.chain()?, &[]).print(output),
        Command::Pending { json, output } => {
            let records = Approvals::new(&files.approvals).pending();
            if json || output.format == Format::Json {
                output::line(PrintableJson(&json!(records).to_string()))?;
            } else {
                records.iter().try_for_each(output::line)?;
            }
            Ok(Status::Yes)
        }
        Command::Delegate { child_pub, narrowing, output } => {
            Minted::token(&open(files)?.delegate(&narrowing.load()?, &child_pub)?).print(output)
        }
        Command::Sign => sign(&open(files)?),
        Command::Proxy { upstream, listen } => super::block_on(proxy(files, upstream, listen)),
    }
}

fn open(files: Files) -> Result<Holder, Failure> {
    if !files.key.exists() {
        let path = files.key.display();
        return Err(format!("there is no holder key at {path}; `holder keygen` or `provision` makes it"))
            .or_exit(Status::No);
    }
    Holder::open(files).or_usage()
}

fn install_warrant(files: Files, args: &Token) -> Outcome {
    if files.inline_warrant.is_some() {
        return Err("TENUO_WARRANT or --warrant would be used instead of the installed warrant; unset it")
            .or_usage();
    }
    let chain = Chain::decode(&input::token(&args.token).or_usage()?).or_exit(Status::No)?;
    let path = files.warrant.clone();
    open(files)?.install(&chain)?;
    Minted::stored(&chain, "file", path.display()).print(args.output)
}

fn install_approval(files: &Files, args: &Token) -> Outcome {
    let hash = match Approvals::new(&files.approvals).install(&input::token(&args.token).or_usage()?) {
        Err(error @ ApprovalError::File(_)) => return Err(error).or_usage(),
        installed => installed.or_exit(Status::No)?,
    };
    match args.output.format {
        Format::Text => output::line(format!("installed an approval for request {hash}"))?,
        Format::Json => output::line(json!({ "request_hash": hash }))?,
    }
    Ok(Status::Yes)
}

fn sign(holder: &Holder) -> Outcome {
    let message = input::bytes("-", false, holder::MAX_REQUEST_BYTES as u64).or_usage()?;
    let message = message.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&message);
    let (body, status) = match holder.sign(message, Check::Local) {
        Ok(signed) => (signed.map_or(message.into(), |signed| signed.body), Status::Yes),
        Err(refusal) => (refusal.response(Refusal::id_of(message)), Status::No),
    };
    let mut stdout = std::io::stdout();
    stdout.write_all(&body).and_then(|()| stdout.flush()).or_unknown()?;
    Ok(status)
}

async fn proxy(files: Files, upstream: Upstream, listen: SocketAddr) -> Outcome {
    let holder = Holder::create(files).or_usage()?;
    if let Err(error) = holder.chain() {
        tracing::warn!("tool calls are denied for now: {}", error_chain(&error));
    }
    // As the first process of a container, it would ignore signals that it does not handle.
    let mut terminate = signal(SignalKind::terminate()).or_unknown()?;
    let proxy = Proxy::bind(listen, holder, upstream).await.or_usage()?;
    tracing::info!("signing proxy listening on http://{}/mcp", proxy.address().or_unknown()?);
    tokio::select! {
        served = proxy.serve() => served.or_unknown()?,
        _ = terminate.recv() => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    Ok(Status::Yes)
}

impl From<WarrantError> for Failure {
    fn from(error: WarrantError) -> Self {
        let status = match &error {
            WarrantError::File(_) => Status::Usage,
            WarrantError::Mint(error) => mint_status(error),
            _ => Status::No,
        };
        Self::new(status, error)
    }
}
