//! The newest versions that were ever in force, kept on disk so that a restart allows no rollback.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use tenuo::WarrantId;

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
    /// Of a sandbox's own list, the ids that its issuer's top-level list lacks: 16 bytes each, in base64.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    own_ids: String,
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
        .map(|it| ((it.sandbox.clone(), keys::to_hex(it.issuer())), (Floor::of(it), own_ids(policy, it))))
        .collect();
    if let Some(old) = old {
        let edited = edits_allowed && offered.version == old.policy.version;
        if !edited && !old.policy.admits(offered) {
            return Err(rollback("the policy".into(), offered.version, old.policy.version));
        }
        for ListFloor { sandbox, issuer, floor, own_ids } in &old.lists {
            let what = || revocation::describe(sandbox.as_ref(), issuer);
            let key = (sandbox.clone(), issuer.clone());
            match lists.get(&key) {
                Some((new, _)) if floor.admits(*new) => {}
                Some((new, _)) => return Err(rollback(what(), new.version, floor.version)),
                None if is_needed(policy, sandbox.as_ref(), issuer) => {
                    return Err(PolicyError::ListDropped(what()));
                }
                // The issuer may be trusted again one day. A sandbox that is gone stays gone.
                None if sandbox.is_none() => drop(lists.insert(key, (*floor, String::new()))),
                None => check_handed_over(policy, sandbox.as_ref(), issuer, own_ids)?,
            }
        }
    }
    check_peer_floors(policy)?;
    let lists = lists.into_iter().map(|((sandbox, issuer), (floor, own_ids))| ListFloor {
        sandbox,
        issuer,
        floor,
        own_ids,
    });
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

fn own_ids(policy: &Policy, list: &RevocationList) -> String {
    let shared = policy.lists.iter().find(|shared| shared.issuer() == list.issuer());
    let own = list
        .sandbox
        .iter()
        .flat_map(|_| list.ids())
        .filter(|id| shared.is_none_or(|shared| !shared.revokes(id)));
    BASE64_STANDARD.encode(own.flat_map(|id| *id.as_bytes()).collect::<Vec<_>>())
}

/// A top-level list that takes the place of a sandbox's own must revoke what only that one did.
fn check_handed_over(
    policy: &Policy,
    scope: Option<&SandboxId>,
    issuer: &str,
    own_ids: &str,
) -> Result<(), PolicyError> {
    let mut lists = scope.and_then(|id| policy.sandbox(id)).into_iter().flat_map(|sandbox| &sandbox.lists);
    let Some(heir) = lists.find(|list| keys::to_hex(list.issuer()) == issuer) else { return Ok(()) };
    let ids = BASE64_STANDARD.decode(own_ids).unwrap_or_default();
    let mut lost =
        ids.as_chunks().0.iter().copied().map(WarrantId::from_bytes).filter(|id| !heir.revokes(id));
    lost.next().map_or(Ok(()), |first| {
        Err(PolicyError::IdsDropped {
            list: revocation::describe(scope, issuer),
            count: 1 + lost.count(),
            first,
        })
    })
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
