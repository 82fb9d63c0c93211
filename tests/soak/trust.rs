//! The operator's side: keys, the trust policy, and the warrants that the sandboxes hold.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tenuo::constraints::{ConstraintSet, Exact, Wildcard};
use tenuo::{ApprovalGateMap, SignedRevocationList, SigningKey, ToolApprovalGate, Warrant};
use tenuo_agent::authority::policy::{PolicyFile, signature_path};
use tenuo_agent::clock::unix_now;
use tenuo_agent::middleware::Gateway;
use tenuo_agent::{keys, userfile};
use tenuo_tests::Lab;

use crate::routes::SERVER;

pub const POLICY: &str = "trust/policy.json";
pub const POLICY_KEY: &str = "policy.pub";
/// The idempotent tool, and the single-use one.
pub const READ: &str = "read_logs";
pub const RESTART: &str = "restart_service";

pub struct Trust {
    pub holder: SigningKey,
    pub approver: SigningKey,
    pub gateway: SigningKey,
    pub tls: Gateway,
    /// An issuer whom no valid policy trusts.
    stranger: SigningKey,
    path: PathBuf,
    state: Mutex<State>,
}

struct State {
    version: u64,
    policy_key: SigningKey,
    issuer: SigningKey,
    sandboxes: BTreeSet<String>,
    revoked: Vec<String>,
    held: Option<Warrants>,
    /// Those that every middleware is known to refuse.
    withdrawn: Vec<Warrants>,
    /// For the control: trust the stranger, and let approvals be used again.
    is_careless: bool,
}

/// For the same holder and tools. The second needs an approval for each restart.
#[derive(Clone)]
pub struct Warrants {
    pub plain: Warrant,
    pub gated: Warrant,
    made_at: i64,
}

impl Trust {
    pub fn new(lab: &Lab) -> Self {
        let key = SigningKey::generate;
        let state = State {
            version: 1,
            policy_key: key(),
            issuer: key(),
            sandboxes: BTreeSet::new(),
            revoked: Vec::new(),
            held: None,
            withdrawn: Vec::new(),
            is_careless: false,
        };
        let (gateway, tls) = (key(), Gateway::new(&["127.0.0.1"]).unwrap());
        lab.write(POLICY_KEY, keys::to_hex(&state.policy_key.public_key()));
        lab.write("gateway.pub", keys::to_hex(&gateway.public_key()));
        userfile::replace(&lab.path("gateway.key"), &gateway.secret_key_bytes(), 0o600).unwrap();
        lab.write("ca.pem", tls.ca_pem());
        lab.write("tls.crt", &tls.credentials().certificate_pem);
        lab.write("tls.key", &tls.credentials().key_pem);
        let (path, mut state) = (lab.path(POLICY), Mutex::new(state));
        let stranger = key();
        let holder = key();
        let approver = key();
        state.get_mut().withdrawn.push(Warrants::new(&stranger, &holder, &approver));
        Self { holder, approver, gateway, tls, stranger, path, state }
    }

    /// Warrants that are good now, whatever the clock has done.
    pub fn warrants(&self) -> Warrants {
        let state = &mut *self.state.lock();
        state.held.take_if(|held| held.made_at.abs_diff(unix_now()) > 25);
        state.held.get_or_insert_with(|| Warrants::new(&state.issuer, &self.holder, &self.approver)).clone()
    }

    /// The stranger's warrants, or some that were revoked or whose issuer was retired lately.
    pub fn withdrawn(&self, choice: usize) -> Warrants {
        let state = self.state.lock();
        let back = choice % 4;
        state.withdrawn[if back == 3 { 0 } else { (state.withdrawn.len() - 1).saturating_sub(back) }].clone()
    }

    pub fn list(&self, id: &str) {
        self.change(|state| _ = state.sandboxes.insert(id.into()));
    }

    pub fn unlist(&self, id: &str) {
        self.change(|state| _ = state.sandboxes.remove(id));
    }

    /// Revokes the warrants in use, or retires their issuer. `await_version` says when that is in force.
    pub fn withdraw(&self, with_issuer: bool, await_version: impl FnOnce(u64)) {
        let old = self.warrants();
        await_version(self.change(|state| {
            state.held = None;
            if with_issuer {
                (state.issuer, state.revoked) = (SigningKey::generate(), Vec::new());
            } else {
                state.revoked.extend([&old.plain, &old.gated].map(|it| it.id().to_string()));
            }
        }));
        self.state.lock().withdrawn.push(old);
    }

    pub fn replace_policy_key(&self, lab: &Lab) {
        self.change(|state| {
            state.policy_key = SigningKey::generate();
            lab.write(POLICY_KEY, keys::to_hex(&state.policy_key.public_key()));
        });
    }

    pub fn become_careless(&self) -> u64 {
        self.change(|state| state.is_careless = true)
    }

    /// Puts a careless policy in place that must be refused: an old one, or a new one with no good signature.
    pub fn forge(&self, is_old: bool) {
        let state = self.state.lock();
        let (version, key) =
            if is_old { (1, &state.policy_key) } else { (state.version + 1, &self.stranger) };
        self.publish(&self.document(&state, version, true), key);
    }

    /// Publishes the true policy under a new version, and gives that.
    pub fn restore(&self) -> u64 {
        self.change(|_| ())
    }

    fn change(&self, change: impl FnOnce(&mut State)) -> u64 {
        let mut state = self.state.lock();
        change(&mut state);
        state.version += 1;
        self.publish(&self.document(&state, state.version, state.is_careless), &state.policy_key);
        state.version
    }

    fn document(&self, state: &State, version: u64, is_careless: bool) -> Value {
        let roots = std::iter::once(&state.issuer).chain(is_careless.then_some(&self.stranger));
        let entry = json!({
            "trusted_roots": roots.map(|root| keys::to_hex(&root.public_key())).collect::<Value>(),
            "destinations": [{"host": SERVER.ip(), "port": SERVER.port(), "path": "/mcp", "tools": [READ, RESTART]}],
            "idempotent_tools": [READ],
        });
        let list = (!state.revoked.is_empty()).then(|| {
            let list = SignedRevocationList::builder().revoke_all(state.revoked.clone()).version(version);
            json!({"signed_list_base64": list.build(&state.issuer).unwrap().to_base64().unwrap()})
        });
        json!({
            "version": version,
            "max_warrant_lifetime_secs": 3600,
            "approval_replay_protection": !is_careless,
            "sandboxes": state.sandboxes.iter().map(|id| (id.clone(), entry.clone())).collect::<Value>(),
            "revocations": list.as_slice(),
        })
    }

    /// The signature goes first, as `policy add` has it.
    fn publish(&self, document: &Value, key: &SigningKey) {
        let draft = self.path.with_file_name("draft");
        userfile::replace(&draft, document.to_string().as_bytes(), 0o644).unwrap();
        PolicyFile::read(&draft).unwrap().sign(key).unwrap();
        std::fs::rename(signature_path(&draft), signature_path(&self.path)).unwrap();
        std::fs::rename(draft, &self.path).unwrap();
    }
}

impl Warrants {
    fn new(issuer: &SigningKey, holder: &SigningKey, approver: &SigningKey) -> Self {
        let mut constraints = ConstraintSet::new();
        constraints.insert("service", Wildcard::new());
        constraints.insert("replicas", Wildcard::new());
        constraints.insert("environment", Exact::new("staging"));
        let grant = || {
            let grant = Warrant::builder().holder(holder.public_key()).ttl(Duration::from_secs(3600));
            grant.capability(READ, constraints.clone()).capability(RESTART, constraints.clone())
        };
        let mut gates = ApprovalGateMap::new();
        gates.insert(RESTART.into(), ToolApprovalGate::whole_tool());
        let gates = tenuo::encode_approval_gate_map(&gates).unwrap();
        let gated = grant().required_approvers(vec![approver.public_key()]).min_approvals(1);
        Self {
            made_at: unix_now(),
            plain: grant().build(issuer).unwrap(),
            gated: gated.extension(tenuo::APPROVAL_GATE_EXTENSION_KEY, gates).build(issuer).unwrap(),
        }
    }
}
