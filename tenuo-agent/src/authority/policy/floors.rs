//! The newest versions that were ever in force, kept on disk so that a restart allows no rollback.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Policy, PolicyError, RevocationList, revocation};
use crate::sandbox_id::SandboxId;
use crate::statefile::Stored;
use crate::{keys, userfile};

#[derive(Serialize, Deserialize)]
pub struct Floors {
    policy: Floor,
    lists: Vec<ListFloor>,
}

impl Stored for Floors {
    const FORMAT: &str = "tenuo-agent.policy-floors.v1";
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Floor {
    version: u64,
    #[serde(with = "const_hex::serde::no_prefix")]
    digest: [u8; 32],
}

#[derive(Serialize, Deserialize)]
struct ListFloor {
    sandbox: Option<SandboxId>,
    issuer: String,
    floor: Floor,
}

impl Floor {
    fn of(list: &RevocationList) -> Self {
        Self { version: list.version(), digest: list.ids_digest() }
    }

    fn admits(self, next: Self) -> bool {
        next.version > self.version || next == self
    }
}

/// The floors with `policy` in force. Refuses one that is older, or has an older list, than `old` knows of.
///
/// With `edits_allowed`, a policy may change and keep its version.
pub fn raise(
    old: Option<&Floors>,
    record: &Path,
    policy: &Policy,
    edits_allowed: bool,
) -> Result<Floors, PolicyError> {
    let rollback =
        |what: String, offered, floor| PolicyError::Rollback { what, offered, floor, record: record.into() };
    let offered = Floor { version: policy.version, digest: policy.digest };
    let mut lists: BTreeMap<_, _> = policy
        .all_lists()
        .map(|it| ((it.sandbox.clone(), keys::to_hex(it.issuer())), Floor::of(it)))
        .collect();
    if let Some(old) = old {
        let edited = edits_allowed && offered.version == old.policy.version;
        if !edited && !old.policy.admits(offered) {
            return Err(rollback("the policy".into(), offered.version, old.policy.version));
        }
        for ListFloor { sandbox, issuer, floor } in &old.lists {
            let what = || revocation::describe(sandbox.as_ref(), issuer);
            let key = (sandbox.clone(), issuer.clone());
            match lists.get(&key) {
                Some(new) if floor.admits(*new) => {}
                Some(new) => return Err(rollback(what(), new.version, floor.version)),
                None if is_needed(policy, sandbox.as_ref(), issuer) => {
                    return Err(PolicyError::ListDropped(what()));
                }
                // The issuer may be trusted again one day. A sandbox that is gone stays gone.
                None if sandbox.is_none() => drop(lists.insert(key, *floor)),
                None => {}
            }
        }
    }
    check_peer_floors(policy)?;
    let lists = lists.into_iter().map(|((sandbox, issuer), floor)| ListFloor { sandbox, issuer, floor });
    Ok(Floors { policy: offered, lists: lists.collect() })
}

/// Whether a sandbox that had this issuer's list still trusts the issuer, and now has no list of it in its place.
fn is_needed(policy: &Policy, scope: Option<&SandboxId>, issuer: &str) -> bool {
    let Ok(issuer) = keys::parse_public(issuer) else { return false };
    match scope {
        Some(id) => policy
            .sandbox(id)
            .is_some_and(|it| it.trusts(&issuer) && it.lists.iter().all(|list| *list.issuer() != issuer)),
        None => policy.sandboxes().any(|(_, sandbox)| sandbox.trusts(&issuer)),
    }
}

/// Honours the floors that tenuo-openshell left behind, where they can be read.
fn check_peer_floors(policy: &Policy) -> Result<(), PolicyError> {
    let mut files = HashMap::<&Path, HashMap<String, (u64, String)>>::new();
    for list in policy.all_lists() {
        let Some(path) = &list.peer_floor else { continue };
        let read = || serde_json::from_slice(&userfile::read(path, 1 << 20).ok()?).ok();
        let floors = files.entry(path).or_insert_with(|| read().unwrap_or_default());
        if let Some(&(floor, _)) = floors.get(&keys::to_hex(list.issuer())).filter(|it| it.0 > list.version())
        {
            let (what, offered) = (list.to_string(), list.version());
            return Err(PolicyError::Rollback { what, offered, floor, record: path.clone() });
        }
    }
    Ok(())
}
