//! Remembers which sandboxes' policies are open, so that neither a restart nor a failure opens the gate.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::openshell::policy::Policy;
use crate::proof::policy::{Cause, Finding};
use crate::proof::{PolicyPart, Verdict};
use crate::sandbox_id::SandboxId;
use crate::statefile::{self, Stored};
use crate::text::error_chain;

impl Stored for PolicyPart {
    const FORMAT: &str = "tenuo-agent.open-policy.v1";
}

pub struct OpenPolicies(PathBuf);

impl OpenPolicies {
    pub fn new(state_dir: &Path) -> Self {
        Self(state_dir.join(super::config::OWN_DIR).join("open-policies"))
    }

    pub fn recall(&self, id: &SandboxId) -> Option<PolicyPart> {
        // The file is there only for an open policy, so one that cannot be read still says that much.
        let unread =
            |error| PolicyPart { verdict: Verdict::Open, source: error_chain(&error).0, audit: None };
        // With no descriptor left, a file that is not there cannot be read either.
        statefile::read(&self.path(id)).unwrap_or_else(|error| self.path(id).exists().then(|| unread(error)))
    }

    pub async fn note(&self, id: &SandboxId, part: &PolicyPart, is_changed: bool) {
        let path = self.path(id);
        if part.verdict != Verdict::Open {
            let _ = fs::remove_file(path);
        } else if is_changed || !path.exists() {
            let part = part.clone();
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || statefile::write(&path, &part)).await
            {
                tracing::warn!("cannot remember that the policy of {id} is open: {}", error_chain(&error));
            }
        }
    }

    /// Forgets the sandboxes that are not listed now and were `unlisted` last time, and gives the next such set.
    /// So one that is removed and added again keeps its record.
    pub fn prune(
        &self,
        is_listed: impl Fn(&SandboxId) -> bool,
        unlisted: &HashSet<SandboxId>,
    ) -> HashSet<SandboxId> {
        let id = |file: fs::DirEntry| file.file_name().to_str()?.strip_suffix(".json")?.parse().ok();
        let ids = fs::read_dir(&self.0).into_iter().flatten().flatten().filter_map(id);
        let now: HashSet<SandboxId> = ids.filter(|id| !is_listed(id)).collect();
        now.intersection(unlisted).for_each(|id| drop(fs::remove_file(self.path(id))));
        now
    }

    fn path(&self, id: &SandboxId) -> PathBuf {
        self.0.join(format!("{id}.json"))
    }
}

/// Whether `new`, the audit of `policy`, is no longer open only because a name has stopped resolving.
pub fn has_lost_sight(old: &PolicyPart, new: &PolicyPart, policy: &Policy) -> bool {
    let (Verdict::Open, Some(was), Verdict::Unknown, Some(is)) =
        (old.verdict, &old.audit, new.verdict, &new.audit)
    else {
        return false;
    };
    // A name that was taken out of the policy has no addresses either, but nothing waits on it.
    let waits_on = |doubt: &Finding, name: &String| {
        let of_rule = policy.endpoints().filter(|(rule, ..)| doubt.rule.as_deref() == Some(rule));
        let mut hosts = of_rule.filter_map(|(.., endpoint)| endpoint.host.as_ref());
        is.protected.iter().any(|server| server.host == *name)
            || (doubt.cause == Cause::Unresolved && hosts.any(|host| host.as_str() == name))
    };
    let lost = was.addresses.keys().filter(|name| !is.addresses.contains_key(*name));
    let mut doubts = lost.flat_map(|name| is.findings.iter().filter(move |doubt| waits_on(doubt, name)));
    doubts
        .any(|doubt| was.findings.iter().any(|hole| hole.verdict == Verdict::Open && hole.rule == doubt.rule))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proof::policy::{Addresses, Question, audit, mcp_servers};

    const POLICY: &str = "
version: 1
network_middlewares:
  warrants: {middleware: tenuo/authorization, endpoints: {include: [mcp.example]}}
network_policies:
  mcp:
    endpoints: [{host: mcp.example, port: 80, protocol: mcp, enforcement: enforce, mcp: {allow_all_known_mcp_methods: true}}]
    binaries: [{path: /bin/a}]
  RULE:
    endpoints: [{host: OTHER, port: 80}]
    binaries: [{path: /bin/a}]
";

    /// The audit of a rule for the `other` host, while all `names` lead to one address.
    fn part(rule: &str, other: &str, names: &[&str]) -> (PolicyPart, Policy) {
        let policy = Policy::parse(&POLICY.replace("RULE", rule).replace("OTHER", other)).unwrap();
        let known = names.iter().map(|&name| (name.into(), ["192.0.2.1".parse().unwrap()].into()));
        let audit = audit(&policy, &Question::new(mcp_servers(&policy)), |_| Addresses::from_iter(known));
        (PolicyPart { verdict: audit.verdict, source: String::new(), audit: Some(audit) }, policy)
    }

    #[test]
    fn a_hole_stays_while_its_rule_does_though_a_name_stops_resolving() {
        let names = ["mcp.example", "example"];
        let stays = |(open, _): &(PolicyPart, Policy), (new, policy): (PolicyPart, Policy)| {
            assert_eq!((open.verdict, new.verdict), (Verdict::Open, Verdict::Unknown));
            has_lost_sight(open, &new, &policy)
        };
        let by_address = part("a", "192.0.2.1", &names);
        assert!(stays(&by_address, part("a", "192.0.2.1", &[])));
        assert!(!stays(&by_address, part("b", "192.0.2.1", &[])));
        let by_name = part("a", "example", &names);
        assert!(stays(&by_name, part("a", "example", &names[..1])));
        assert!(!stays(&by_name, part("a", "other.test", &names)));
        assert!(!stays(&by_name, part("a", "'*.other.test'", &names)));
    }

    #[tokio::test]
    async fn a_record_goes_once_its_sandbox_has_been_unlisted_twice() {
        let dir = tempfile::tempdir().unwrap();
        let (open, ids) = (OpenPolicies::new(dir.path()), ["listed", "gone"].map(|id| id.parse().unwrap()));
        for id in &ids {
            open.note(id, &part("a", "192.0.2.1", &["mcp.example"]).0, true).await;
        }
        let known = || ids.each_ref().map(|id| open.recall(id).is_some());
        let unlisted = open.prune(|id| *id == ids[0], &HashSet::new());
        assert_eq!(known(), [true, true]);
        open.prune(|id| *id == ids[0], &unlisted);
        assert_eq!(known(), [true, false]);
    }
}
