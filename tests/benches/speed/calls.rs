//! Warrants, and signed calls that never repeat, from many holders to several tools.

use std::cell::Cell;
use std::time::Duration;

use serde_json::{Value, json};
use tenuo::approval::{ApprovalPayload, SignedApproval, compute_request_hash};
use tenuo::constraints::{ConstraintSet, Pattern, Range, RegexConstraint, Wildcard};
use tenuo::{ApprovalGateMap, SigningKey, ToolApprovalGate, Warrant, meta_envelope};
use tenuo_agent::clock::unix_now;
use tenuo_agent::keys;

/// The server of `policies/signing-proxy.yaml`.
pub const HOST: &str = "mcp.example.com";
pub const PORT: u32 = 443;
pub const PATH: &str = "/mcp";
pub const HEADERS: [(&str, &str); 3] = [
    ("accept", "application/json, text/event-stream"),
    ("content-type", "application/json"),
    ("mcp-protocol-version", "2025-11-25"),
];
const TOOLS: [&str; 2] = ["read_logs", "restart_service"];
const HOLDERS: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Plain,
    /// Each call has a chain of its own.
    FirstSeen,
    WrongProof,
    Regex,
    Approved,
    /// With about this many more bytes: in the arguments as far as a proof can cover them, then in `_meta`.
    Padded(usize),
    /// `tools/list`, which needs no warrant.
    Listing,
}

pub struct Issuer {
    pub root: SigningKey,
    approver: SigningKey,
    serial: Cell<usize>,
}

pub struct Holder {
    pub key: SigningKey,
    pub chain: Vec<Warrant>,
}

pub struct Calls<'a> {
    issuer: &'a Issuer,
    kind: Kind,
    depth: usize,
    holders: Vec<Holder>,
}

pub fn sandbox_id(number: usize) -> String {
    format!("9716b4ed-4f9c-415f-bd76-{number:012x}")
}

impl Issuer {
    pub fn generate() -> Self {
        Self { root: SigningKey::generate(), approver: SigningKey::generate(), serial: Cell::new(0) }
    }

    /// A trust policy in which every tool is single-use.
    pub fn policy(&self, sandboxes: usize) -> Value {
        let entry = json!({
            "trusted_roots": [keys::to_hex(&self.root.public_key())],
            "destinations": [{"host": HOST, "port": PORT, "path": PATH, "tools": TOOLS}],
        });
        let sandboxes: Value = (0..sandboxes).map(|number| (sandbox_id(number), entry.clone())).collect();
        json!({"version": 1, "max_warrant_lifetime_secs": 3600, "sandboxes": sandboxes})
    }

    pub fn calls(&self, kind: Kind, depth: usize) -> Calls<'_> {
        let holders = (0..HOLDERS).map(|_| self.holder(kind, depth)).collect();
        Calls { issuer: self, kind, depth, holders }
    }

    pub fn holder(&self, kind: Kind, depth: usize) -> Holder {
        let mut constraints = ConstraintSet::new();
        match kind {
            Kind::Regex => {
                constraints.insert("service", RegexConstraint::new("^pay(ments|roll)-[0-9]{1,9}$").unwrap())
            }
            _ => constraints.insert("service", Pattern::new("payments-*").unwrap()),
        }
        constraints.insert("replicas", Range::max(5.0).unwrap());
        constraints.insert("note", Wildcard::new());
        let mut key = SigningKey::generate();
        let mut root = Warrant::builder().holder(key.public_key()).ttl(Duration::from_secs(3000));
        let mut gates = ApprovalGateMap::new();
        for tool in TOOLS {
            root = root.capability(tool, constraints.clone());
            gates.insert(tool.into(), ToolApprovalGate::whole_tool());
        }
        if kind == Kind::Approved {
            let gates = tenuo::encode_approval_gate_map(&gates).unwrap();
            root = root.required_approvers(vec![self.approver.public_key()]).min_approvals(1);
            root = root.extension(tenuo::APPROVAL_GATE_EXTENSION_KEY, gates);
        }
        let mut chain = vec![root.build(&self.root).unwrap()];
        for parent in 0..depth - 1 {
            let child = SigningKey::generate();
            let link = chain[parent].attenuate().inherit_all().holder(child.public_key()).build(&key);
            chain.push(link.unwrap());
            key = child;
        }
        Holder { key, chain }
    }

    /// The next call, as an MCP client sends it.
    pub fn unsigned(&self, padding: usize) -> Value {
        let serial = self.serial.replace(self.serial.get() + 1);
        // Tenuo's own reader takes strings of at most 8 KiB, and 64 KiB of them.
        let lines = vec!["x".repeat(1000); (padding / 1000).min(60)];
        let note = if lines.is_empty() { json!("nightly") } else { json!(lines) };
        let arguments =
            json!({"service": format!("payments-{serial}"), "replicas": serial % 5, "note": note});
        let mut params = json!({"name": TOOLS[serial / HOLDERS % TOOLS.len()], "arguments": arguments});
        if padding > 60_000 {
            params["_meta"] = json!({"example.com/context": "x".repeat(padding - 60_000)});
        }
        json!({"jsonrpc": "2.0", "id": serial, "method": "tools/call", "params": params})
    }

    fn approve(&self, leaf: &Warrant, tool: &str, arguments: &str) -> SignedApproval {
        let (arguments, now) = (meta_envelope::args_from_json(arguments).unwrap(), unix_now() as u64);
        let holder = Some(leaf.authorized_holder());
        let payload = ApprovalPayload {
            version: 1,
            request_hash: compute_request_hash(&leaf.id().to_string(), tool, &arguments, holder),
            nonce: (self.serial.get() as u128).to_be_bytes(),
            external_id: "operator".into(),
            approved_at: now,
            expires_at: now + 300,
            extensions: None,
        };
        SignedApproval::create(payload, &self.approver)
    }
}

impl Calls<'_> {
    pub fn take(&self, count: usize) -> Vec<Vec<u8>> {
        (0..count).map(|_| self.next().to_string().into()).collect()
    }

    fn next(&self) -> Value {
        let Self { issuer, kind, depth, .. } = *self;
        let mut call = issuer.unsigned(if let Kind::Padded(bytes) = kind { bytes } else { 0 });
        if kind == Kind::Listing {
            (call["method"], call["params"]) = (json!("tools/list"), json!({"cursor": "x".repeat(128)}));
            return call;
        }
        let fresh = (kind == Kind::FirstSeen).then(|| issuer.holder(kind, depth));
        let Holder { key, chain } = fresh.as_ref().unwrap_or(&self.holders[issuer.serial.get() % HOLDERS]);
        let key = if kind == Kind::WrongProof { &issuer.approver } else { key };
        let params = &mut call["params"];
        let (tool, arguments) = (params["name"].as_str().unwrap(), params["arguments"].to_string());
        let approval = (kind == Kind::Approved).then(|| issuer.approve(&chain[depth - 1], tool, &arguments));
        let envelope =
            meta_envelope::sign_meta(chain, key, tool, &arguments, unix_now(), approval.as_slice());
        params["_meta"]["tenuo"] = envelope.unwrap().to_json();
        call
    }
}
