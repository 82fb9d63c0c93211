//! `status`

use std::fmt;

use super::exit::{Failure, OrExit, Outcome, Status as Exit};
use super::output::{Output, Table};
use crate::agent::status::{Row, State, Status};
use crate::discovery::RuntimeState;
use crate::fence::{Fences, Mode};
use crate::paths;
use crate::proof::kernel::Prover;
use crate::proof::{Claims, Host, PolicyPart};
use crate::text::Printable;

pub fn run(output: Output) -> Outcome {
    let reported = Status::of_running_agent(&paths::state_dir());
    let status = match reported
        .map_err(|error| format!("cannot read the agent's status ({error}); run this as root"))
        .or_unknown()?
    {
        Some(status) => status,
        None => from_kernel()?,
    };
    output.print(&Shown(status))?;
    Ok(Exit::Yes)
}

fn from_kernel() -> Result<Status, Failure> {
    let Some(fences) = Fences::open_existing(&paths::pin_dir())? else { return Ok(Status::default()) };
    let (host, mut prover, mut sandboxes) = (Host::probe(), Prover::default(), Vec::new());
    fences.sweep()?;
    for record in fences.list()? {
        let policy =
            PolicyPart::unknown("no agent runs to audit OpenShell's policy; `tenuo-agent prove` does");
        let claims =
            Claims::new(record.id.clone(), prover.prove_recorded(&fences, &record), policy, host.clone());
        let counters = fences.counters(&record)?;
        sandboxes.push(Row::new(
            record.id.clone(),
            record.origin,
            State::Fenced,
            Some(&record),
            Some(&claims),
            counters,
        ));
    }
    Ok(Status { agent: None, sandboxes })
}

#[derive(serde::Serialize)]
struct Shown(Status);

impl fmt::Display for Shown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const AUDIT: &str = "AUDIT ONLY";
        let Status { agent, sandboxes } = &self.0;
        let is_auditing = agent.as_ref().is_some_and(|agent| agent.mode == Mode::Audit);
        let mark = if is_auditing { format!(" ({AUDIT})") } else { String::new() };
        match agent {
            None => writeln!(f, "Agent:      not running; fences stay up, and new sandboxes get none")?,
            Some(agent) if is_auditing => {
                writeln!(f, "Agent:      running (pid {}); {AUDIT}, nothing is blocked", agent.pid)?
            }
            Some(agent) => writeln!(f, "Agent:      running (pid {}), enforcing", agent.pid)?,
        }
        if let Some(middleware) = agent.as_ref().and_then(|agent| agent.middleware.as_ref()) {
            let state =
                middleware.problem.as_ref().map_or("ready".into(), |problem| format!("not ready: {problem}"));
            writeln!(f, "Middleware: {}, {}{mark}", middleware.listen, Printable(state))?;
        }
        for runtime in agent.iter().flat_map(|agent| &agent.runtimes) {
            let state = match &runtime.state {
                RuntimeState::Watching => "watching".into(),
                RuntimeState::Absent => "absent".into(),
                RuntimeState::Lost(why) => format!("LOST: {why}"),
            };
            writeln!(
                f,
                "{:12}{}{mark}",
                format!("{:?}:", runtime.origin),
                Printable(format!("{}, {state}", runtime.address))
            )?;
        }
        if sandboxes.is_empty() {
            return write!(f, "\nNo sandbox.");
        }
        let mut table = Table::new(["SANDBOX", "NAME", "FENCE", "KERNEL", "POLICY", "CALLS", "ATTEMPTS"]);
        for row in sandboxes {
            let fence = row.topology.clone().unwrap_or_else(|| row.state.to_string().to_uppercase());
            let fence = if is_auditing || row.mode == Some(Mode::Audit) {
                format!("{fence}, {AUDIT}")
            } else {
                fence
            };
            let [kernel, policy] =
                [row.kernel, row.policy].map(|it| it.map_or("-".into(), |it| it.to_string()));
            let calls = row.calls_allowed.map_or("-", |allowed| if allowed { "allowed" } else { "DENIED" });
            table.row([
                &row.id,
                &row.name.as_deref().unwrap_or("-"),
                &fence,
                &kernel,
                &policy,
                &calls,
                &row.denied,
            ]);
        }
        write!(f, "\n{table}")?;
        for row in sandboxes.iter().filter(|row| !row.problems.is_empty()) {
            write!(f, "\n\n{}:", row.id)?;
            row.problems.iter().try_for_each(|problem| write!(f, "\n  - {}", Printable(problem)))?;
        }
        Ok(())
    }
}
