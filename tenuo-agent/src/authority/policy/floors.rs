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

#[derive(Clone, Serialize, Deserialize)]
struct ListFloor {
    sandbox: Option<SandboxId>,
    issuer: String,
    floor: Floor,
    /// Of a sandbox's own list, the ids that its issuer's top-level list lacks.
    #[serde(default, skip_serializing_if = "Ids::is_empty")]
    own_ids: Ids,
}

/// Stored as 16 bytes each, in base64.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
struct Ids(Vec<[u8; 16]>);

impl Ids {
    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl From<Ids> for String {
    fn from(ids: Ids) -> Self {
        BASE64_STANDARD.encode(ids.0.as_flattened())
    }
}

impl TryFrom<String> for Ids {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match BASE64_STANDARD.decode(text).as_deref().map(<[u8]>::as_chunks) {
            Ok((ids, [])) => Ok(Self(ids.to_vec())),
            _ => Err("`own_ids` is not a whole number of warrant ids in base64"),
        }
    }
}

impl ListFloor {
    fn of(list: &RevocationList, policy: &Policy) -> Self {
        let shared = policy.lists.iter().find(|shared| shared.issuer() == list.issuer());
        let ids = list.sandbox.iter().flat_map(|_| list.ids());
        let own = ids.filter(|id| shared.is_none_or(|shared| !shared.revokes(id)));
        Self {
            sandbox: list.sandbox.clone(),
            issuer: keys::to_hex(list.issuer()),
            floor: Floor { version: list.version(), digest: list.ids_digest() },
            own_ids: Ids(own.map(|id| *id.as_bytes()).collect()),
        }
    }

    fn key(&self) -> (Option<SandboxId>, String) {
        (self.sandbox.clone(), self.issuer.clone())
    }

    fn name(&self) -> String {
        revocation::describe(self.sandbox.as_ref(), &self.issuer)
    }

    /// Whether a sandbox that had this list still trusts the issuer, and now has no list of it in its place.
    fn is_needed(&self, policy: &Policy) -> bool {
        let Ok(issuer) = keys::parse_public(&self.issuer) else { return false };
        match &self.sandbox {
            Some(id) => policy
                .sandbox(id)
                .is_some_and(|it| it.trusts(&issuer) && it.lists.iter().all(|list| *list.issuer() != issuer)),
            None => policy.sandboxes().any(|(_, sandbox)| sandbox.trusts(&issuer)),
        }
    }

    /// A top-level list that takes the place of a sandbox's own must revoke what only that one did.
    fn check_handed_over(&self, policy: &Policy) -> Result<(), PolicyError> {
        let mut lists = self.sandbox.iter().filter_map(|id| policy.sandbox(id)).flat_map(|it| &it.lists);
        let Some(heir) = lists.find(|list| keys::to_hex(list.issuer()) == self.issuer) else { return Ok(()) };
        let mut lost =
            self.own_ids.0.iter().copied().map(WarrantId::from_bytes).filter(|id| !heir.revokes(id));
        let Some(first) = lost.next() else { return Ok(()) };
        Err(PolicyError::IdsDropped { list: self.name(), count: 1 + lost.count(), first })
    }
}

impl Floor {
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
    let lists = policy.all_lists().map(|list| ListFloor::of(list, policy));
    let mut lists: BTreeMap<_, _> = lists.map(|list| (list.key(), list)).collect();
    if let Some(old) = old {
        let edited = edits_allowed && offered.version == old.policy.version;
        if !edited && !old.policy.admits(offered) {
            return Err(rollback("the policy".into(), offered.version, old.policy.version));
        }
        for was in &old.lists {
            match lists.get(&was.key()) {
                Some(new) if was.floor.admits(new.floor) => {}
                Some(new) => return Err(rollback(was.name(), new.floor.version, was.floor.version)),
                None if was.is_needed(policy) => return Err(PolicyError::ListDropped(was.name())),
                // The issuer may be trusted again one day. A sandbox that is gone stays gone.
                None if was.sandbox.is_none() => drop(lists.insert(was.key(), was.clone())),
                None => was.check_handed_over(policy)?,
            }
        }
    }
    check_peer_floors(policy)?;
    Ok(Floors { policy: offered, lists: lists.into_values().collect() })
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
