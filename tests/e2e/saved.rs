//! Files as people really save them give the same result, or a message that names the cause.

use std::fs::{self, File};

use tenuo_tests::{Caller, Lab, Run, tools};

type Saving = fn(&str) -> Vec<u8>;

fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(order).collect()
}

const SAME_TEXT: [(&str, Saving); 7] = [
    ("CRLF", |text| text.replace('\n', "\r\n").into()),
    ("a BOM", |text| format!("\u{feff}{text}").into()),
    ("PowerShell's UTF-16", |text| {
        utf16(&format!("\u{feff}{}", text.replace('\n', "\r\n")), u16::to_le_bytes)
    }),
    ("big-endian UTF-16", |text| utf16(&format!("\u{feff}{text}"), u16::to_be_bytes)),
    ("stray spaces", |text| format!("\n \n{}\n\n", text.replace('\n', " \t\n")).into()),
    ("indented", |text| text.lines().flat_map(|line| ["  ", line, "\n"]).collect::<String>().into()),
    ("no last newline", |text| text.trim_end().into()),
];

const CHECK: &str = "policy check --policy trust.json";
const SIGNED: &str = "policy check --policy trust.json --policy-signing-key issuer.pub";
const AUDIT: &str = "policy check --policy example.json --no-dns --openshell-policy openshell.yaml";
const CONFIG: &str = "config check --config config.toml";
const INSPECT: &str = "warrant inspect warrant --trusted-root issuer.pub";
const VERIFY: &str = "verify proof.json --key node.pub --max-age 1000years";
const APPROVE: &str =
    "approve --pending pending.json --approver-key issuer.key --trusted-root issuer.pub --yes";

/// Each file, and a command that prints what it made of it.
const READERS: [(&str, &str); 11] = [
    ("trust.json", CHECK),
    ("trust.json.sig", SIGNED),
    ("openshell.yaml", AUDIT),
    ("config.toml", CONFIG),
    ("issuer.pub", INSPECT),
    ("issuer.key", "holder keygen --key issuer.key"),
    ("issuer.pem", "holder keygen --key issuer.pem"),
    ("warrant", INSPECT),
    ("approval", "holder install-approval approval"),
    ("proof.json", VERIFY),
    (
        "capabilities.json",
        "warrant issue --holder issuer.pub --issuer-key issuer.key --capabilities @capabilities.json --require-approval nothing --approver issuer.pub",
    ),
];

/// One of each kind. The trust policy holds a revocation list.
fn files() -> Lab {
    let lab = Lab::new();
    Caller::new(&lab, &["box"]);
    let run = |arguments: &str| lab.agent(arguments).run().ok().stdout;
    run(
        "revoke tnu_wrt_0123456789abcdef0123456789abcdef --issuer-key issuer.key --policy trust.json --sign-with issuer.key",
    );
    for (name, source) in [
        ("example.json", "policies/trust-policy.json"),
        ("trust-policy.json", "policies/trust-policy.json"),
        ("openshell.yaml", "policies/signing-proxy.yaml"),
        ("config.toml", "policies/config.toml"),
        ("capabilities.json", "policies/incident-response.warrant.json"),
        ("proof.json", "tests/fixtures/stored/0.1.0/proof.json"),
        ("node.pub", "tests/fixtures/stored/0.1.0/state/node.pub"),
    ] {
        fs::copy(tools::repo(source), lab.path(name)).unwrap();
    }
    lab.write("issuer.pem", tenuo_agent::keys::read_secret(&lab.path("issuer.key")).unwrap().to_pem());
    let grant = r#"--capabilities {"read_logs":{}} --require-approval read_logs --approver issuer.pub"#;
    run(&format!(
        "warrant issue --holder {} --issuer-key issuer.key {grant} --out warrant",
        run("holder keygen")
    ));
    run("holder install-warrant warrant");
    lab.agent("holder sign").stdin(File::open(lab.path("call.json")).unwrap()).run().expect_status(1);
    lab.write("pending.json", run("holder pending --json"));
    lab.write("approval", run(&format!("{APPROVE} --ttl 1h")));
    lab
}

/// What `command` makes of the file as it is, and as `saving` leaves it.
fn compare(lab: &Lab, file: &str, command: &str, saving: impl Fn(&str) -> Vec<u8>) -> [String; 2] {
    let (text, outcome) =
        (fs::read_to_string(lab.path(file)).unwrap(), || lab.agent(command).run().to_string());
    let (before, saved) = (outcome(), saving(&text));
    assert_ne!(saved, text.as_bytes(), "{file} is unchanged");
    lab.write(file, saved);
    let after = outcome();
    lab.write(file, text);
    [before, after]
}

#[test]
fn every_kind_of_file_means_the_same_in_any_encoding_and_with_any_spacing() {
    let lab = files();
    for (file, command) in READERS {
        for (name, saving) in SAME_TEXT {
            let [before, after] = compare(&lab, file, command, saving);
            assert!(before.contains("stdout\n--- stderr") == (file == "capabilities.json"), "{before}");
            assert_eq!(before, after, "{file}: {name}");
        }
        let [_, refusal] = compare(&lab, file, command, |text| utf16(text, u16::to_le_bytes));
        assert!(refusal.contains("UTF-8"), "{file} in UTF-16 with no BOM: {refusal}");
    }
}

#[test]
fn letter_case_wrapping_and_anchors_change_nothing() {
    let lab = files();
    let upper_hex: Saving = |text| {
        let is_hex =
            |word: &str| word.trim().len() >= 64 && word.trim().bytes().all(|b| b.is_ascii_hexdigit());
        let words = text.split('"').map(|word| if is_hex(word) { word.to_uppercase() } else { word.into() });
        words.collect::<Vec<_>>().join("\"").into()
    };
    let upper_host: Saving = |text| text.replace("mcp.example.com", "MCP.Example.COM").into();
    let wrapped: Saving = |text| text.as_bytes().chunks(40).collect::<Vec<_>>().join(&b"\r\n"[..]);
    let anchors: Saving = |text| {
        let merged =
            text.replace("- host: mcp.example.com", "- <<: &base {host: &host mcp.example.com, port: 1}");
        merged.replace("[mcp.example.com]", "[*host]").into()
    };
    for (file, command, saving) in [
        ("trust.json", CHECK, upper_hex),
        ("trust.json", CHECK, |text| text.replace("_base64\": \"", "_base64\": \" \\r\\n").into()),
        ("trust.json.sig", SIGNED, upper_hex),
        ("trust.json.sig", SIGNED, wrapped),
        ("issuer.pub", INSPECT, upper_hex),
        ("issuer.pub", INSPECT, |text| format!("0x{text}").to_uppercase().into()),
        ("issuer.key", "holder keygen --key issuer.key", upper_hex),
        ("warrant", INSPECT, wrapped),
        ("approval", "holder install-approval approval", wrapped),
        ("example.json", AUDIT, upper_host),
        ("openshell.yaml", AUDIT, upper_host),
        ("openshell.yaml", AUDIT, anchors),
    ] {
        let [before, after] = compare(&lab, file, command, saving);
        assert!(before.starts_with("status Some(0)"), "{before}");
        assert_eq!(before, after, "{file}");
    }
}

#[test]
fn what_cannot_mean_the_same_is_named() {
    let lab = files();
    for (file, command, from, to, cause) in [
        ("trust.json", SIGNED, "\n", "\r\n", "line ends"),
        ("trust.json", CHECK, "\"version\"", "“version”", "line 2 column 3, which has '“'"),
        ("trust.json", CHECK, "  \"version\"", "\u{a0}\"version\"", r"which has '\u{a0}'"),
        ("openshell.yaml", AUDIT, "port: 443", "port: '443'", "without quotes"),
        ("openshell.yaml", AUDIT, "    binaries", "\tbinaries", r"\tbinaries"),
        ("openshell.yaml", AUDIT, "host: mcp.example.com", "host: 'mcp.example.com '", "white space"),
        ("openshell.yaml", AUDIT, "[mcp.example.com]", "[*nothing]", "line 30"),
        ("config.toml", CONFIG, "\"enforce\"", "\"Enforce\"", "expected `enforce`"),
        ("proof.json", VERIFY, "\"box\"", "\"box \"", "changed after it was signed"),
    ] {
        let [_, refusal] = compare(&lab, file, command, |text| text.replace(from, to).into());
        assert!(refusal.contains(cause) && !refusal.starts_with("status Some(0)"), "{to}: {refusal}");
    }
}
