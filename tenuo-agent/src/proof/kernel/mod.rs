//! The kernel part of a proof: can traffic leave the sandbox without passing its supervisor?
//!
//! Everything here is read from the kernel at the time of asking.

mod mounts;
mod processes;
mod sweep;
mod workload;

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::workload::Confinement;
use super::Verdict;
use crate::fence::{Attached, Fault, Fence, Fences, Mode, Record, Topology, Unfenced};
use crate::text::{Printable, error_chain};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelPart {
    pub verdict: Verdict,
    pub paths: Vec<Row>,
    /// `None` if the sandbox has no fence.
    pub fence: Option<FenceFacts>,
}

/// One way out, and the evidence about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    pub path: Path,
    pub verdict: Verdict,
    pub evidence: String,
    pub fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Path {
    Fence,
    Links,
    SocketHooks,
    Rule,
    Packets,
    ForeignSockets,
    Capabilities,
    HostSockets,
    OutsideProcesses,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FenceFacts {
    #[serde(flatten)]
    pub topology: Topology,
    /// The cookie of the sandbox's network namespace.
    pub netns: u64,
    pub programs: Vec<Program>,
    /// The weakest over the workload's processes; `None` while it has none.
    pub workload: Option<Confinement>,
    pub unfenced: Unfenced,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    #[serde(flatten)]
    pub attached: Attached,
    pub tag: String,
}

impl Row {
    fn closed(path: Path, evidence: impl Into<String>) -> Self {
        Self { path, verdict: Verdict::Closed, evidence: evidence.into(), fix: None }
    }

    fn not(verdict: Verdict, path: Path, evidence: impl Into<String>, fix: &str) -> Self {
        Self { path, verdict, evidence: evidence.into(), fix: Some(fix.into()) }
    }

    fn unread(path: Path, error: &(dyn std::error::Error + 'static)) -> Self {
        Self::not(
            Verdict::Unknown,
            path,
            error_chain(error).0,
            "run `tenuo-agent preflight` as root on the host",
        )
    }

    /// Open if there are any `findings`, of which it lists the first few.
    fn unless(path: Path, findings: &[String], fix: &str, otherwise: impl Into<String>) -> Self {
        const LISTED: usize = 3;
        let more = findings.len().checked_sub(LISTED + 1).map(|more| format!("and {} more", more + 1));
        let listed: Vec<_> = findings.iter().take(LISTED).cloned().chain(more).collect();
        if listed.is_empty() {
            Self::closed(path, otherwise)
        } else {
            Self::not(Verdict::Open, path, listed.join("; "), fix)
        }
    }
}

impl KernelPart {
    fn new(paths: Vec<Row>, fence: Option<FenceFacts>) -> Self {
        Self { verdict: paths.iter().map(|row| row.verdict).max().unwrap_or(Verdict::Unknown), paths, fence }
    }

    /// The part for a sandbox that has no fence to read.
    pub fn without_fence(verdict: Verdict, why: impl Into<String>) -> Self {
        let fix = "run `tenuo-agent fence add --sandbox-id ID --pid PID`, or start or restart the agent";
        Self::new(vec![Row::not(verdict, Path::Fence, why, fix)], None)
    }
}

/// Makes kernel parts. It remembers what need not be done twice.
#[derive(Default)]
pub struct Prover {
    sweeps: sweep::Sweeps,
    host: Option<workload::HostView>,
    /// Set for a sandbox whose last proof was not closed, so that its findings need no second look.
    pub is_hasty: bool,
}

impl Prover {
    /// For a fence that the caller does not have open.
    pub fn prove_recorded(&mut self, fences: &Fences, record: &Record) -> KernelPart {
        match fences.reopen(record.clone()) {
            Ok(Some(fence)) => self.prove(fences, &fence),
            Ok(None) => KernelPart::without_fence(Verdict::Unknown, "no process is in its network namespace"),
            Err(error) => KernelPart::new(vec![Row::unread(Path::Fence, &error)], None),
        }
    }

    pub fn prove(&mut self, fences: &Fences, fence: &Fence) -> KernelPart {
        let reading = match fences.read(fence) {
            Ok(reading) if reading.faults.contains(&Fault::Removed) => {
                return KernelPart::without_fence(Verdict::Open, Fault::Removed.to_string());
            }
            Ok(reading) => reading,
            Err(error) => return KernelPart::new(vec![Row::unread(Path::Fence, &error)], None),
        };
        let faults = |wanted: fn(&Fault) -> bool| -> Vec<_> {
            reading.faults.iter().filter(|fault| wanted(fault)).map(Fault::to_string).collect()
        };
        const REPAIR: &str = "`tenuo-agent run` restores a fence; by hand, run `fence add` again";
        let record = &fence.record;
        let ends: Vec<_> =
            reading.attached.iter().filter_map(|it| Some(it.link.as_ref()?.0.as_str())).collect();
        let links = Row::unless(
            Path::Links,
            &faults(|it| {
                matches!(
                    it,
                    Fault::Detached { .. }
                        | Fault::NotFirst { .. }
                        | Fault::Xdp { .. }
                        | Fault::Uncovered { .. }
                )
            }),
            &format!("remove any link that is not a veth, and any XDP program; {REPAIR}"),
            match ends.join(", ") {
                ends if ends.is_empty() => "no link leads out of the namespace".into(),
                ends => format!(
                    "our program is first on the host end of every link ({ends}), with no XDP before it"
                ),
            },
        );
        let rule = format!("the maps let {} leave", record.topology);
        let rule = Row::unless(Path::Rule, &faults(|it| *it == Fault::WrongRule), REPAIR, rule);
        let packets = if record.mode == Mode::Audit {
            Row::not(Verdict::Unknown, Path::Packets, "not tried, since the fence only audits", ENFORCE)
        } else if links.verdict == Verdict::Closed {
            self.sweeps.row(fences, fence, &reading.attached, rule.verdict == Verdict::Closed)
        } else {
            Row::not(Verdict::Unknown, Path::Packets, "not tried, since a link is not fenced", REPAIR)
        };
        let (workload, confinement) = self.workload(fence);
        let missing = faults(|it| matches!(it, Fault::HookMissing(_)));
        let hooks = (!missing.is_empty()).then(|| Row::unless(Path::SocketHooks, &missing, REPAIR, ""));

        let mut paths = vec![enforcement(fences, fence), links, rule, packets];
        paths.extend(
            workload.into_iter().map(|row| hooks.clone().filter(|it| it.path == row.path).unwrap_or(row)),
        );
        let tagged =
            |attached: Attached| Program { tag: fences.tag(attached.id).unwrap_or_default(), attached };
        let facts = FenceFacts {
            topology: record.topology.clone(),
            netns: record.netns,
            programs: reading.attached.into_iter().map(tagged).collect(),
            workload: confinement,
            unfenced: record.unfenced,
        };
        KernelPart::new(paths, Some(facts))
    }

    /// A supervisor's child holds its parent's sockets and capabilities for the moment before it becomes
    /// the workload, so a finding about processes counts only if it lasts.
    fn workload(&mut self, fence: &Fence) -> (Vec<Row>, Option<Confinement>) {
        let mut found = workload::rows(fence, &mut self.host);
        for pause in [10, 40, 150] {
            if self.is_hasty || found.0.iter().all(|row| row.verdict == Verdict::Closed) {
                break;
            }
            std::thread::sleep(Duration::from_millis(pause));
            self.host = None;
            let earlier = std::mem::replace(&mut found, workload::rows(fence, &mut self.host));
            if pause > 10 && earlier.0 == found.0 {
                break;
            }
        }
        found
    }
}

const ENFORCE: &str = "run the agent, or `fence add` again, with --mode enforce";

fn enforcement(fences: &Fences, fence: &Fence) -> Row {
    if fence.record.mode == Mode::Audit {
        return Row::not(Verdict::Open, Path::Fence, "the fence only audits, and blocks nothing", ENFORCE);
    }
    match has_rival(fences, fence) {
        Err(error) => Row::unread(Path::Fence, &*error),
        Ok(true) => Row::not(
            Verdict::Open,
            Path::Fence,
            "another running sandbox claims the same id",
            "stop the impostor",
        ),
        Ok(false) => {
            Row::closed(Path::Fence, format!("enforcing, {} topology", fence.record.topology.name()))
        }
    }
}

fn has_rival(fences: &Fences, fence: &Fence) -> Result<bool, Box<dyn std::error::Error>> {
    for record in fences.find(&fence.record.id)?.into_iter().filter(|it| it.netns != fence.record.netns) {
        match fences.reopen(record) {
            Ok(Some(other)) if !other.processes()?.is_empty() => return Ok(true),
            Err(error) if !error.is_gone() => return Err(error.into()),
            _ => {}
        }
    }
    Ok(false)
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for KernelPart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for row in &self.paths {
            writeln!(f, "  {:8}{:19}{}", row.verdict, row.path, Printable(&row.evidence))?;
            if let Some(fix) = &row.fix {
                writeln!(f, "  {:27}fix: {}", "", Printable(fix))?;
            }
        }
        let Some(fence) = &self.fence else { return Ok(()) };
        for Program { attached, tag } in &fence.programs {
            if let Some((link, kind)) = &attached.link {
                let program =
                    format!("{} id {} tag {tag} on {link} ({kind:?})", attached.program, attached.id);
                writeln!(f, "  Program: {}", Printable(program))?;
            }
        }
        if let Some(workload) = &fence.workload {
            writeln!(f, "  Workload: {workload}")?;
        }
        let Unfenced { milliseconds, packets } = fence.unfenced;
        writeln!(f, "  Unfenced: for at most {milliseconds} ms; {packets} packets were sent before the fence")
    }
}
