//! An authority in a scratch folder, and one call that it allows.

use std::time::{Duration, Instant};

use serde_json::json;
use tempfile::TempDir;
use tenuo::SigningKey;
use tenuo::meta_envelope::{TenuoMeta, sign_meta};
use tenuo_agent::authority::{Authority, Request, Settings, Verdict};
use tenuo_agent::warrant::Grant;
use tenuo_agent::{clock, keys};
use tokio::runtime::Runtime;

pub const ARGUMENTS: &str = r#"{"n":1.5,"text":"é","list":[9007199254740993,null,{"a":true}]}"#;

pub struct Bench {
    pub dir: TempDir,
    runtime: Runtime,
    proof: TenuoMeta,
    made: Instant,
}

impl Bench {
    /// The warrant grants `read` and `write`, and the proof is for `read`.
    pub fn new(idempotent_tools: &[&str]) -> Self {
        let (dir, key) = (TempDir::new().unwrap(), SigningKey::from_bytes(&[1; 32]));
        let policy = json!({"max_warrant_lifetime_secs": 3600, "sandboxes": {"box": {
            "trusted_roots": [keys::to_hex(&key.public_key())],
            "destinations": [{"host": "mcp.test", "port": 443, "path": "/mcp", "tools": ["*"]}],
            "idempotent_tools": idempotent_tools,
        }}});
        std::fs::write(dir.path().join("trust.json"), policy.to_string()).unwrap();
        let capabilities = r#"{"read": {}, "write": {}}"#.parse().unwrap();
        let grant = Grant { capabilities, gate: None, ttl: Duration::from_secs(3600), terminal: false };
        let chain = grant.mint(&key, &key.public_key()).unwrap();
        let proof = sign_meta(chain.links(), &key, "read", ARGUMENTS, clock::unix_now(), &[]).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        Self { dir, runtime, proof, made: Instant::now() }
    }

    /// The call, with stand-ins for its warrant and proof.
    pub fn call() -> String {
        let meta = r#"{"tenuo":{"warrant":"WARRANT","signature":"PROOF"}}"#;
        let params = format!(r#"{{"name":"read","arguments":{ARGUMENTS},"_meta":{meta}}}"#);
        format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}"#)
    }

    pub fn is_proof_old(&self) -> bool {
        self.made.elapsed() > Duration::from_secs(25)
    }

    pub fn open(&self) -> Option<Authority> {
        let settings = Settings::new(self.dir.path().join("trust.json"), self.dir.path());
        self.runtime.block_on(Authority::open(Settings { calls_per_sec: None, ..settings })).ok()
    }

    pub fn decide(&self, authority: &Authority, headers: Vec<(&str, &str)>, body: &str) -> Verdict {
        let body =
            body.replacen("PROOF", &self.proof.signature, 1).replacen("WARRANT", &self.proof.warrant, 1);
        self.runtime.block_on(authority.decide(&Request {
            sandbox_id: "box",
            method: "POST",
            host: "mcp.test",
            port: 443,
            path: "/mcp",
            headers,
            body: body.as_bytes(),
            ..Request::default()
        }))
    }
}
