//! `tenuo-agent serve`

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use super::exit::{Failure, OrExit, Outcome, Status};
use crate::audit::{self, Log, Writer};
use crate::authority::OpenError;
use crate::authority::gate::{Gate, Gating};
use crate::middleware::{self, Options, ServeError, Server};
use crate::proof::nodes::Nodes;
use crate::proof::store::Store;
use crate::proof::{Intake, Strictness, relay};
use crate::valkey::Connection;
use crate::{keys, paths};

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("nodes").multiple(true)))]
pub struct Args {
    /// Where /live, /ready and /metrics are served
    #[arg(long, value_name = "IP:PORT", default_value_t = middleware::DEFAULT_ADMIN_LISTEN)]
    admin_listen: SocketAddr,
    #[command(flatten)]
    options: Options,
    /// Allow a call only under a proof from the node with this public key, or its file; repeatable
    #[arg(long, value_name = "KEY", help_heading = "Proofs from node agents, through the replay store")]
    #[arg(group = "nodes")]
    node_key: Vec<String>,
    /// As --node-key, for each file in this folder, which is read again every second
    #[arg(long, value_name = "DIR", group = "nodes")]
    #[arg(help_heading = "Proofs from node agents, through the replay store")]
    node_key_dir: Option<PathBuf>,
    /// What an unknown policy part of a proof does
    #[arg(long, value_enum, default_value_t, requires = "nodes", ignore_case = true)]
    #[arg(help_heading = "Proofs from node agents, through the replay store")]
    gate: Strictness,
}

pub fn run(args: Args) -> Outcome {
    let listen = args.options.listen;
    let mut config = args.options.config(&paths::state_dir()).or_usage()?;
    let nodes = Nodes { keys: keys::public_arguments(&args.node_key).or_usage()?, dir: args.node_key_dir };
    nodes.read().1.or_usage()?;
    let gate = Gate::new();
    let relay = config.authority.valkey.clone().filter(|_| !nodes.is_empty());
    if !nodes.is_empty() {
        relay
            .as_ref()
            .ok_or("--node-key needs --replay-redis-url, where the nodes publish their proofs")
            .or_usage()?;
        config.authority.gating = Gating::On(gate.clone());
    }
    if std::env::var_os("OTEL_EXPORTER_OTLP_ENDPOINT").is_some() {
        tracing::warn!(
            "OTEL_EXPORTER_OTLP_ENDPOINT is ignored: decisions go to receipts and /metrics, not to traces"
        );
    }
    let claim = |settings| Store::claim(&config.authority.receipt_log).map(|it| (settings, Arc::new(it)));
    let relay = relay.map(claim).transpose().or_usage()?;
    crate::sys::process::raise_descriptor_limit().or_unknown()?;
    super::block_on(async {
        let mut interrupt = signal(SignalKind::interrupt()).or_unknown()?;
        let mut terminate = signal(SignalKind::terminate()).or_unknown()?;
        let mut hangup = signal(SignalKind::hangup()).or_unknown()?;
        let mut server = Server::open(config).await.map_err(|error| match error {
            ServeError::Open(OpenError::Replay(_)) => Failure::new(Status::Unknown, error),
            _ => Failure::new(Status::Usage, error),
        })?;
        let bind = |address, flag| middleware::bind(address, flag).and_then(TcpListener::from_std).or_usage();
        let (listener, admin) = (bind(listen, "--listen")?, bind(args.admin_listen, "--admin-listen")?);
        let events = Writer::start(Log::open(&paths::state_dir())).or_unknown()?;
        let decisions = audit::Decisions::start(move |event| events.send(event)).or_unknown()?;
        server.observe(move |decision| decisions.note(decision));
        if let Some((settings, proofs)) = relay {
            let store = Connection::open(&settings).await.or_unknown()?;
            tokio::spawn(nodes.keep(move |node| {
                let intake = Intake::new(&gate, proofs.clone(), args.gate);
                relay::follow(store.clone(), settings.key_prefix.clone(), node, intake)
            }));
        }
        let authority = server.authority().clone();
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
