//! `fence add|list|remove`

use std::fmt;
use std::net::{IpAddr, SocketAddrV4};

use serde::Serialize;

use super::exit::{Failure, OrExit, Outcome, Status};
use super::output::{Output, Table};
use crate::audit::{self, Log};
use crate::fence::{self, Fences, Mode, Plan, Record, Topology};
use crate::paths;
use crate::sandbox_id::SandboxId;
use crate::text::Printable;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Fence a running sandbox. The fence stays up after this command ends
    Add(Add),
    /// Show each fence, as the kernel has it now
    List(Output),
    /// Take a fence down
    Remove {
        id: SandboxId,
        #[command(flatten)]
        output: Output,
    },
}

#[derive(clap::Args)]
pub struct Add {
    /// The id to audit the sandbox under
    #[arg(long, value_name = "ID")]
    sandbox_id: SandboxId,
    /// Any process of the workload
    #[arg(long)]
    pid: u32,
    /// What may leave the sandbox's network namespace
    #[arg(long, value_enum, default_value = "veth", ignore_case = true)]
    topology: Kind,
    /// With `veth`: the proxy [default: 10.200.0.1:3128]
    #[arg(long, value_name = "IP:PORT")]
    proxy: Option<SocketAddrV4>,
    /// With `pod`: an address of the supervisor's pod or service (up to four)
    #[arg(long, value_name = "IP", value_delimiter = ',', required_if_eq("topology", "pod"))]
    supervisor: Vec<IpAddr>,
    /// Whether to deny, or only to record
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    mode: Mode,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    /// TCP to the proxy: OpenShell 0.0.x
    Veth,
    /// Nothing: OpenShell 0.1.x on Docker and Podman
    Loopback,
    /// TCP 5500 with the supervisor: OpenShell 0.1.x on Kubernetes
    Pod,
}

pub fn run(command: Command) -> Outcome {
    match command {
        Command::Add(args) => add(args),
        Command::List(output) => list(output),
        Command::Remove { id, output } => remove(&id, output),
    }
}

impl From<fence::Error> for Failure {
    fn from(error: fence::Error) -> Self {
        let status = match error {
            fence::Error::NotFenced(_) => Status::No,
            _ if error.is_usage() => Status::Usage,
            _ => Status::Unknown,
        };
        Self::new(status, error)
    }
}

fn add(args: Add) -> Outcome {
    let topology = match (args.topology, args.proxy, args.supervisor.is_empty()) {
        (Kind::Veth, proxy, true) => Topology::Veth { proxy: proxy.unwrap_or(Topology::DEFAULT_PROXY) },
        (Kind::Loopback, None, true) => Topology::Loopback,
        (Kind::Pod, None, _) => Topology::Pod { supervisor: args.supervisor, port: Topology::CONTROL_PORT },
        _ => {
            return Err("--proxy goes with --topology veth, and --supervisor with --topology pod").or_usage();
        }
    };
    let plan = Plan { mode: args.mode, ..Plan::for_process(args.sandbox_id, args.pid, topology)? };
    let fences = Fences::open(&paths::pin_dir())?;
    let fence = fences.apply(plan, None)?;
    let faults = fences.read(&fence)?.faults.iter().map(ToString::to_string).collect();
    let row = Row::new(&fences, fence.record, faults)?;
    args.output.print(&row)?;
    Ok(row.faults.is_empty().into())
}

fn list(output: Output) -> Outcome {
    let mut rows = Vec::new();
    if let Some(fences) = Fences::open_existing(&paths::pin_dir())? {
        fences.sweep()?;
        for record in fences.list()? {
            let faults = match fences.reopen(record.clone()) {
                Ok(Some(fence)) => fences.read(&fence)?.faults.iter().map(ToString::to_string).collect(),
                Ok(None) => vec!["no process is in its network namespace, so it cannot be checked".into()],
                Err(error) => vec![crate::text::error_chain(&error).to_string()],
            };
            rows.push(Row::new(&fences, record, faults)?);
        }
    }
    output.print(&Rows(rows))?;
    Ok(Status::Yes)
}

fn remove(id: &SandboxId, output: Output) -> Outcome {
    let fences =
        Fences::open_existing(&paths::pin_dir())?.ok_or_else(|| fence::Error::NotFenced(id.clone()))?;
    fences.remove(id)?;
    audit::collect(&fences, &Log::open(&paths::state_dir())).or_unknown()?;
    output.print(&Removed { removed: id })?;
    Ok(Status::Yes)
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    record: Record,
    denied: u64,
    housekeeping: u64,
    faults: Vec<String>,
}

impl Row {
    fn new(fences: &Fences, record: Record, faults: Vec<String>) -> Result<Self, Failure> {
        let counters = fences.counters(&record)?;
        Ok(Self { record, denied: counters.denied, housekeeping: counters.housekeeping, faults })
    }

    fn state(&self) -> String {
        match (self.record.mode, self.faults.join("; ")) {
            (Mode::Enforce, faults) if faults.is_empty() => "enforcing".into(),
            (Mode::Enforce, faults) => format!("OPEN: {faults}"),
            (Mode::Audit, faults) => format!("AUDIT ONLY, nothing is blocked {faults}").trim_end().into(),
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} may leave; {}", self.record.id, self.record.topology, Printable(self.state()))
    }
}

#[derive(Serialize)]
struct Rows(Vec<Row>);

impl fmt::Display for Rows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return write!(f, "No sandbox is fenced.");
        }
        let mut table = Table::new(["SANDBOX", "TOPOLOGY", "MAY LEAVE", "HOST ENDS", "DENIED", "STATE"]);
        for row in &self.0 {
            let record = &row.record;
            let ends: Vec<_> = record.links.iter().map(|link| link.host_name.as_str()).collect();
            let ends = if ends.is_empty() { "-".into() } else { ends.join(",") };
            table.row([
                &record.id,
                &record.topology.name(),
                &record.topology,
                &ends,
                &row.denied,
                &row.state(),
            ]);
        }
        table.fmt(f)
    }
}

#[derive(Serialize)]
struct Removed<'a> {
    removed: &'a SandboxId,
}

impl fmt::Display for Removed<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is no longer fenced.", self.removed)
    }
}
