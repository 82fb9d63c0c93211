//! What operators write, and names that the kernel hands on. Whatever is taken must survive being written back.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use tenuo::SigningKey;
use tenuo::meta_envelope::decode_warrant_chain;
use tenuo_agent::agent::config::Config;
use tenuo_agent::authority::policy::{ANY, Document, Policy};
use tenuo_agent::keys;
use tenuo_agent::sandbox_id::SandboxId;
use tenuo_agent::sys::mounts;
use tenuo_agent::warrant::{Chain, Grant, Summary, allowed_arguments};

use super::{Check, Target, assert_printable, repo_text, seed};

pub const TARGET: Target = Target {
    name: "files",
    words: r#""*" [::1] 0x7f.1 xn-- %2e 。 \u001b 0x -----BEGIN -----END "valid_until":1, "mcp":{}, "exact":
        "one_of": "not_one_of": "pattern": "regex": "subpath": "cidr": "url_pattern": "url_safe": "wildcard":true
        "min": 1e300 [publish] redis_url rediss://:pw@h \040"#,
    seeds,
    start,
};

fn key() -> SigningKey {
    SigningKey::from_bytes(&[1; 32])
}

fn mint(capabilities: &str) -> Option<Chain> {
    let (capabilities, ttl) = (capabilities.parse().ok()?, Duration::from_secs(3600));
    Grant { capabilities, gate: None, ttl, terminal: false }.mint(&key(), &key().public_key()).ok()
}

fn seeds() -> Vec<Vec<u8>> {
    let policy = repo_text("policies/trust-policy.json");
    let kinds = r#"{"a": {"b": {"cidr": "10.0.0.0/8"}, "c": {"subpath": "/a"}, "d": {"pattern": "a*"},
        "e": {"url_pattern": "https://*.a.test/*"}, "f": {"exact": [1.5]}}}"#;
    let [small, large] =
        [1, 4200].map(|size| mint(&json!({"a": {"b": "c".repeat(size)}}).to_string()).unwrap());
    vec![
        seed(0, policy.replace("mcp.example.com", "[fd00::1]")),
        seed(0, policy.replace("mcp.", "%2a.")),
        seed(0, policy.replace(".com", "。")),
        seed(0, policy),
        seed(1, repo_text("policies/incident-response.warrant.json")),
        seed(1, kinds),
        seed(2, small.encoded()),
        seed(
            2,
            format!(
                "-----BEGIN TENUO WARRANT CHAIN-----\n{}\n-----END TENUO WARRANT CHAIN-----",
                small.encoded()
            ),
        ),
        seed(2, BASE64_STANDARD.decode(small.encoded()).unwrap()),
        seed(2, BASE64_STANDARD.decode(large.encoded()).unwrap()),
        seed(3, key().public_key().to_pem()),
        seed(3, key().to_pem()),
        seed(3, keys::to_hex(&key().public_key())),
        seed(4, "user = 'a'\n[middleware]\npolicy = 'a'\n[publish]\nredis_url = 'rediss://:pw@h'"),
        seed(4, "mode = 1"),
        seed(5, "9716B4ED-4f9c-415f-bd76-9e64d7995b4e"),
        seed(6, b"/a b\\040\n\xff"),
    ]
}

fn start() -> Check {
    let dir = tempfile::tempdir().unwrap();
    Box::new(move |input| {
        let Some((kind, bytes)) = input.split_first() else { return false };
        let text = str::from_utf8(bytes).ok();
        let taken = match kind % 7 {
            0 => text.and_then(trust_policy),
            1 => text.and_then(capabilities),
            2 => warrant(bytes),
            3 => key_file(dir.path(), bytes),
            4 => text.and_then(|text| Config::parse(Path::new("/config.toml"), text).ok()).map(drop),
            5 => text.and_then(sandbox_id),
            _ => mount_point(dir.path(), bytes),
        };
        taken.is_some()
    })
}

/// `policy add` and `revoke` write the whole policy anew, and must not change what it says.
fn trust_policy(text: &str) -> Option<()> {
    let document: Document = serde_json::from_str(text).ok()?;
    let saved = json!(document);
    assert_eq!(json!(serde_json::from_str::<Document>(&saved.to_string()).unwrap()), saved);
    for it in document.sandboxes.values().flat_map(|sandbox| &sandbox.destinations) {
        let (host, port) = (it.host.to_ascii_uppercase(), it.port.get().into());
        assert!(it.matches(&host, port, &it.path) && !it.matches(&format!("a{host}"), port, &it.path));
        assert_eq!(it.matches(&host, port, &format!("{}/", it.path)), it.path == ANY);
    }
    Policy::new(document, [0; 32], 0).ok().map(drop)
}

/// What `warrant inspect` shows must grant the same again.
fn capabilities(text: &str) -> Option<()> {
    let chain = mint(text)?;
    let read = Chain::decode(chain.encoded().as_bytes()).unwrap();
    read.verify_links().unwrap();
    assert_printable(Summary::of(&read));
    let shown = |chain: &Chain| {
        let arguments = |tool: String| (tool.clone(), allowed_arguments(chain.leaf(), &tool).unwrap());
        json!(chain.leaf().tools().into_iter().map(arguments).collect::<serde_json::Map<_, _>>())
    };
    assert_eq!(shown(&read), shown(&chain));
    if let Some(again) = mint(&shown(&chain).to_string()) {
        assert_eq!(shown(&again), shown(&chain));
    }
    Some(())
}

/// Nobody can change a signed warrant, and Tenuo reads raw CBOR as we do.
fn warrant(bytes: &[u8]) -> Option<()> {
    let chain = Chain::decode(bytes).ok();
    if matches!(bytes, [0x80..=0x9f, ..]) {
        let tenuos =
            decode_warrant_chain(&BASE64_STANDARD.encode(bytes)).ok().and_then(|it| Chain::new(it).ok());
        assert_eq!(chain.as_ref().map(Chain::encoded), tenuos.as_ref().map(Chain::encoded));
    }
    let chain = chain?;
    assert_printable(Summary::of(&chain));
    if *chain.root_issuer() == key().public_key() {
        assert_eq!(chain.links()[0].tools(), ["a"]);
    }
    assert_eq!(Chain::decode(chain.encoded().as_bytes()).unwrap().encoded(), chain.encoded());
    Some(())
}

fn key_file(dir: &Path, bytes: &[u8]) -> Option<()> {
    let path = dir.join("key");
    std::fs::write(&path, bytes).unwrap();
    let (public, secret) = (keys::read_public(&path).ok(), keys::read_secret(&path).ok());
    if let (Some(public), Some(secret)) = (&public, &secret) {
        assert_eq!(public.to_bytes(), secret.secret_key_bytes());
    }
    let public = public.or(secret.map(|secret| secret.public_key()))?;
    assert_eq!(keys::parse_public(&keys::to_hex(&public)), Ok(public));
    Some(())
}

/// An id names files.
fn sandbox_id(text: &str) -> Option<()> {
    let id: SandboxId = text.parse().ok()?;
    assert_eq!(id.as_str().parse().ok().as_ref(), Some(&id));
    assert_eq!(Path::new(id.as_str()).file_name().unwrap(), id.as_str());
    Some(())
}

/// A sandbox chooses the name, and the kernel escapes four bytes of it.
fn mount_point(dir: &Path, name: &[u8]) -> Option<()> {
    let escape =
        |&byte: &u8| if b" \t\n\\".contains(&byte) { format!("\\{byte:03o}").into() } else { vec![byte] };
    let escaped: Vec<u8> = name.iter().flat_map(escape).collect();
    let line = [b"36 35 98:0 ", &*escaped, b" ", &escaped, b" rw shared:1 - ext4 /dev/root rw\n"].concat();
    std::fs::write(dir.join("mountinfo"), line).unwrap();
    let [mount] = &mounts::of(dir).unwrap()[..] else { panic!("one line is not one mount") };
    let names = [&mount.root, &mount.point].map(|path| path.as_os_str().as_bytes());
    assert_eq!((names, &*mount.fs_type), ([name; 2], "ext4"));
    Some(())
}
