//! `tenuo-agent policy check`

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use super::exit::{OrExit, Outcome, Status};
use super::output::Output;
use super::policy::sandboxes;
use super::policy_audit::AuditArgs;
use crate::authority::policy::{ANY, Name, Policy, PolicyError, PolicyFile};
use crate::clock::unix_now;
use crate::keys;
use crate::proof::Verdict;
use crate::proof::policy::Audit;
use crate::sandbox_id::SandboxId;
use crate::text::{Printable, error_chain};
use crate::userfile::FileError;

#[derive(clap::Args)]
pub struct Args {
    /// The trust policy
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
    /// The public key, or its file, that must have signed the policy
    #[arg(long, value_name = "KEY", env = "TENUO_POLICY_SIGNING_KEY")]
    policy_signing_key: Option<String>,
    /// Audit a sandbox's effective OpenShell policy for ways around the middleware
    #[arg(long, value_name = "FILE")]
    openshell_policy: Option<PathBuf>,
    /// Audit against this sandbox's destinations, instead of all sandboxes'
    #[arg(long, value_name = "ID", requires = "openshell_policy")]
    sandbox_id: Option<SandboxId>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    audit: AuditArgs,
}

pub fn run(args: &Args) -> Outcome {
    let key = args.policy_signing_key.as_deref().map(keys::public_argument).transpose().or_usage()?;
    let now = unix_now();
    let loaded = PolicyFile::read(&args.policy).and_then(|file| {
        let policy = file.policy(now)?;
        key.as_ref().map_or(Ok(()), |key| file.verify(key)).map(|()| policy)
    });
    let mut report = Checked { signature_checked: key.is_some(), ..Checked::default() };
    match loaded {
        Err(error @ PolicyError::File(FileError::Read { .. })) => return Err(error).or_usage(),
        Err(error) => report.error = Some(error_chain(&error).0),
        Ok(policy) => {
            (report.version, report.sandboxes) = (Some(policy.version), Some(policy.sandboxes().len()));
            (report.error, report.warnings) = (policy.lapse(now), warnings(&policy));
            let audit = |path| args.audit.audit_file(path, &policy, args.sandbox_id.as_ref());
            report.audit = args.openshell_policy.as_deref().map(audit).transpose()?;
        }
    }
    report.valid = report.error.is_none();
    report.verdict = report.audit.as_ref().map(|audit| audit.verdict);
    args.output.print(&report)?;
    Ok(report.verdict.filter(|_| report.valid).map_or(report.valid.into(), Status::from))
}

fn warnings(policy: &Policy) -> Vec<String> {
    let mut warnings = Vec::new();
    for (id, sandbox) in policy.sandboxes() {
        let entry = &sandbox.entry;
        for destination in entry.destinations.iter().filter(|it| it.path == ANY) {
            warnings.push(format!(
                "sandbox {id}: any GET or DELETE to {destination} gets credentials without a warrant"
            ));
        }
        for tool in entry.idempotent_tools.iter().map(Name::to_string) {
            if !entry.destinations.iter().any(|destination| destination.serves(&tool)) {
                warnings
                    .push(format!("sandbox {id}: the idempotent tool {tool} is at none of its destinations"));
            }
        }
    }
    warnings.sort();
    if !policy.approval_replay_protection {
        warnings
            .push("approval_replay_protection is off, so one approval can be used until it expires".into());
    }
    warnings
}

#[derive(Default, Serialize)]
struct Checked {
    valid: bool,
    error: Option<String>,
    version: Option<u64>,
    sandboxes: Option<usize>,
    signature_checked: bool,
    warnings: Vec<String>,
    /// The audit's, repeated here for scripts.
    #[serde(skip_serializing_if = "Option::is_none")]
    verdict: Option<Verdict>,
    #[serde(skip_serializing_if = "Option::is_none")]
    audit: Option<Audit>,
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.error {
            Some(error) => write!(f, "invalid: {}", Printable(error))?,
            None => {
                let signature = if self.signature_checked { "good" } else { "not checked" };
                let (version, count) = (self.version.unwrap_or_default(), self.sandboxes.unwrap_or_default());
                write!(f, "valid: version {version}, {}, signature {signature}", sandboxes(count))?;
            }
        }
        self.warnings.iter().try_for_each(|warning| write!(f, "\nwarning: {}", Printable(warning)))?;
        self.audit.iter().try_for_each(|audit| write!(f, "\n{audit}"))
    }
}
