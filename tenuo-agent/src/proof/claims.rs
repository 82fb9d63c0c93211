//! What a proof says. These types are a stored format.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Verdict;
use super::kernel::KernelPart;
use super::policy::{self, Audit, Protected, Question};
use crate::openshell::policy::Policy;
use crate::preflight::{self, seccomp::ListenerMode};
use crate::sandbox_id::SandboxId;
use crate::text::Printable;

/// What no proof claims, whatever its verdict.
pub const NOT_CLAIMED: [&str; 5] = [
    "anything about the time before the fence went up, or after the proof was made",
    "that the host's root, its kernel or OpenShell's supervisor can be trusted",
    "anything about other names or addresses of a protected server than those listed",
    "that data cannot leave by a permitted request, a shared file or a side channel",
    "that the workload cannot open a vsock later: its seccomp filter decides that",
];

/// The claims hold no time and no process id unless something is wrong, so they change only when the
/// sandbox's situation does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claims {
    pub sandbox: SandboxId,
    /// The worse of the two parts' verdicts.
    pub verdict: Verdict,
    pub kernel: KernelPart,
    pub policy: PolicyPart,
    pub host: Host,
}

impl Claims {
    pub fn new(sandbox: SandboxId, kernel: KernelPart, policy: PolicyPart, host: Host) -> Self {
        Self { sandbox, verdict: kernel.verdict.max(policy.verdict), kernel, policy, host }
    }

    /// Each thing that keeps the verdict from `closed`, with its fix.
    pub fn problems(&self) -> Vec<String> {
        let rows = self.kernel.paths.iter().filter(|row| row.verdict != Verdict::Closed);
        let kernel = rows.map(|row| format!("{}; {}", row.evidence, row.fix.as_deref().unwrap_or_default()));
        let policy = match &self.policy.audit {
            Some(audit) => audit.findings.iter().map(|it| format!("{}; {}", it.message, it.fix)).collect(),
            None => vec![self.policy.source.clone()],
        };
        kernel.chain(policy).collect()
    }
}

/// Traffic that the supervisor would relay without asking the middleware.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PolicyPart {
    pub verdict: Verdict,
    /// Where OpenShell's policy came from, or why there is none.
    pub source: String,
    pub audit: Option<Audit>,
}

impl PolicyPart {
    pub fn unknown(why: impl Into<String>) -> Self {
        Self { verdict: Verdict::Unknown, source: why.into(), audit: None }
    }

    /// Audits a policy with this host's view of names. With no trust policy to say what is protected,
    /// the policy's own MCP endpoints are. It blocks on DNS.
    pub fn of(
        source: String,
        policy: &Policy,
        protected: Option<BTreeSet<Protected>>,
        registration: &str,
        strict: bool,
    ) -> Self {
        let protected = protected.unwrap_or_else(|| policy::mcp_servers(policy));
        let question = Question { registration: registration.into(), strict, ..Question::new(protected) };
        let audit = policy::audit(policy, &question, policy::resolve_on_sandbox_host);
        Self { verdict: audit.verdict, source, audit: Some(audit) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    pub kernel: String,
    pub boot_id: String,
    pub landlock_abi: Option<u32>,
    pub seccomp_listener_mode: ListenerMode,
}

impl Host {
    /// Tries Landlock and seccomp in child processes, so the caller must have one thread.
    pub fn probe() -> Self {
        let (landlock_abi, seccomp_listener_mode) = preflight::sandboxing();
        let system = nix::sys::utsname::uname().ok();
        let text = |part: fn(&nix::sys::utsname::UtsName) -> &std::ffi::OsStr| {
            system.as_ref().map(part).unwrap_or_default().to_string_lossy().into()
        };
        Self {
            name: text(|system| system.nodename()),
            kernel: text(|system| system.release()),
            boot_id: procfs::sys::kernel::random::boot_id().unwrap_or_default().trim().into(),
            landlock_abi,
            seccomp_listener_mode,
        }
    }
}

impl fmt::Display for Claims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Sandbox {}: {}\n", self.sandbox, self.verdict.to_string().to_uppercase())?;
        writeln!(f, "Kernel: {} (traffic that avoids the supervisor)\n{}", self.kernel.verdict, self.kernel)?;
        writeln!(f, "Policy: {} (traffic that the supervisor relays)", self.policy.verdict)?;
        writeln!(f, "  {}", Printable(&self.policy.source))?;
        for line in self
            .policy
            .audit
            .iter()
            .flat_map(|audit| audit.to_string().lines().map(String::from).collect::<Vec<_>>())
        {
            writeln!(f, "{}", format!("  {line}").trim_end())?;
        }
        let Host { name, kernel, boot_id, landlock_abi, seccomp_listener_mode } = &self.host;
        let landlock = landlock_abi.map_or("absent".into(), |abi| format!("ABI {abi}"));
        let host = format!("{name}, Linux {kernel}, boot {boot_id}");
        write!(
            f,
            "\nHost: {}, Landlock {landlock}, seccomp listener {seccomp_listener_mode}",
            Printable(host)
        )
    }
}
