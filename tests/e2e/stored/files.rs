use std::fs::{self, File};
use std::path::Path;

use nix::fcntl::{FcntlArg, fcntl};
use serde_json::{Value, json};
use tenuo::receipt::ReceiptPayload;
use tenuo::{SigningKey, WarrantId};
use tenuo_agent::authority::policy::PolicyFile;
use tenuo_agent::holder::{ApprovalError, Approvals, Files, Holder};
use tenuo_agent::operator::{choose, parse_listing};
use tenuo_agent::receipts::{self, Label, NO_CHAIN, Receipts};
use tenuo_agent::{keys, sandbox};
use tenuo_tests::{Agent, Lab, Run, Workload};

use super::{CONFIG, REVOKED, UPGRADE, each_release, json, only, text};

const VERIFY: &str = "verify proof.json --key state/node.pub --max-age 1000years";
const SERVE: &str = "serve --insecure-dev --policy trust.json --policy-signing-key issuer.pub";

fn secret(lab: &Lab, path: &str) -> SigningKey {
    keys::read_secret(&lab.path(path)).unwrap()
}

fn append_receipt(lab: &Lab, label: Label) {
    let (log, key) = (receipts::default_log(&lab.state_dir()), secret(lab, "state/middleware/receipt.key"));
    let payload = ReceiptPayload::deny_before_pop(NO_CHAIN.into(), "request", 0, "", "test");
    Receipts::open(&log, &key, false).unwrap().write(payload, label).unwrap();
}

#[test]
fn keys_give_their_public_halves() {
    each_release(|lab| {
        for (private, public) in [
            ("issuer.key", "issuer.pub"),
            ("state/node.key", "state/node.pub"),
            ("state/middleware/receipt.key", "state/receipts/receipts.pub"),
        ] {
            assert_eq!(secret(lab, private).public_key(), keys::read_public(&lab.path(public)).unwrap());
        }
    });
}

#[test]
fn a_proof_verifies() {
    each_release(|lab| {
        let verified = lab.agent(&format!("{VERIFY} --format json")).run().expect_status(1).json();
        assert_eq!((&verified["valid"], &verified["sandbox"]), (&true.into(), &"box".into()));
        assert_eq!(verified["kernel"]["verdict"], "closed");
        assert_eq!(verified["policy"]["audit"]["findings"][0]["cause"], "not_selected");
    });
}

#[test]
fn receipts_verify_with_their_proofs_and_checkpoints_and_go_on() {
    each_release(|lab| {
        let verify =
            |flags: &str| lab.agent(&format!("receipts verify --format json {flags}")).run().ok().json();
        let report = verify("--node-key state/node.pub");
        assert_eq!([&report["allowed"], &report["proven"], &report["checkpoints"]], [1, 1, 1]);
        append_receipt(lab, Label::default());
        let entries = lab.agent("receipts export").run().ok().json_lines();
        let [.., allowed, denied, appended] = &entries[..] else { panic!("{entries:?}") };
        let shown = ["sandbox_id", "destination", "tool", "outcome"].map(|key| &allowed[key]);
        assert_eq!(shown, ["box", "10.77.0.10:8931/mcp", "read_logs", "allow"]);
        assert_eq!(denied["reason_code"], "tenuo_verifier_failed");
        assert_eq!(appended["sequence"], entries.len());

        let results = "--log state/receipts/receipts.results.jsonl";
        assert_eq!(verify(results)["checkpoints"], 1);
        let result = lab.agent(&format!("receipts export {results}")).run().ok().json();
        assert_eq!((&result["outcome"], &result["result_bytes"]), (&"delivered".into(), &77.into()));
    });
}

#[test]
fn events_are_shown() {
    each_release(|lab| {
        let ran = lab.agent("events --sandbox box").run().ok();
        for part in ["ALLOWED POST", "[tool:read_logs]", "-> 10.200.0.1:80 [policy:"] {
            assert!(ran.stdout.contains(part) && ran.stderr.is_empty(), "{part}: {ran}");
        }
    });
}

#[test]
fn a_signed_policy_loads_and_its_floors_refuse_an_older_one() {
    each_release(|lab| {
        let file = PolicyFile::read(&lab.path("trust.json")).unwrap();
        file.verify(&secret(lab, "issuer.key").public_key()).unwrap();
        let policy = file.policy(1 << 40).unwrap();
        let lists = &policy.sandbox(&"box".parse().unwrap()).unwrap().lists;
        assert!(lists[0].revokes(&WarrantId::from_string(REVOKED).unwrap()));

        let mut document = json(lab.path("trust.json"));
        document["revocations"] = json!([]);
        for (version, refusal) in [(1, "version 2 was in force"), (3, "was in force and is gone")] {
            document["version"] = version.into();
            lab.write("trust.json", document.to_string());
            lab.agent("policy sign --policy trust.json --key issuer.key").run().ok();
            lab.agent(SERVE).start().wait_for(refusal);
        }
    });
}

#[test]
fn an_agent_starts_on_the_state_and_remembers_an_open_policy_whatever_its_version() {
    each_release(|lab| {
        let sandbox = Workload::with_veth().confined();
        sandbox.fence(lab, "box", "");
        let problems =
            || Agent::start(lab, CONFIG).await_row("box", "policy", "open")["problems"].to_string();
        assert!(problems().contains("selects that host"));
        make_newer(&lab.path("state/agent/open-policies/box.json"));
        assert!(problems().contains(UPGRADE));
    });
}

#[test]
fn the_status_of_a_running_agent_and_the_entry_of_a_running_sandbox_are_read() {
    each_release(|lab| {
        let _agent = tenuo_agent::statefile::lock(&lab.path("state/agent.lock")).unwrap();
        let row = &lab.agent("status --format json").run().ok().json()["sandboxes"][0];
        assert_eq!([&row["id"], &row["kernel"], &row["policy"]], ["box", "closed", "open"]);
        make_newer(&lab.path("state/status.json"));
        assert!(lab.agent("status").run().stderr.contains(UPGRADE));

        let entry = lab.path("state/sandboxes/embedded.jsonl");
        let keeper = File::options().append(true).open(&entry).unwrap();
        let lock = libc::flock { l_type: libc::F_WRLCK as i16, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
        fcntl(&keeper, FcntlArg::F_OFD_SETLK(&lock)).unwrap();
        let find = || sandbox::find(&lab.state_dir(), &"embedded".parse().unwrap());
        assert!(find().unwrap().unwrap().policy_in_force.ends_with("sandboxes/embedded.yaml"));
        make_newer(&entry);
        assert!(find().unwrap_err().to_string().contains(UPGRADE));
    });
}

/// They have expired, so the commands would no longer list them.
#[test]
fn a_holders_warrant_waiting_call_and_approvals_are_read() {
    each_release(|lab| {
        let chain = Holder::open(Files::in_dir(&lab.path(".tenuo"))).unwrap().chain().unwrap();
        assert_eq!(*chain.root_issuer(), secret(lab, "issuer.key").public_key());
        let listing = parse_listing(&text(only(lab, ".tenuo/approvals/pending/*.json"))).unwrap();
        let pending = choose(listing, None).unwrap();
        assert!(pending.tool == "read_logs" && pending.request.matches_warrant(chain.leaf()).unwrap());
        let approved = only(lab, &format!(".tenuo/approvals/approved/{}.*.cbor", pending.request_hash));
        for file in [approved, lab.path(".tenuo/approvals/last-sent")] {
            match Approvals::new(&lab.path("approvals")).install(&fs::read(file).unwrap()) {
                Ok(hash) => assert_eq!(hash, pending.request_hash),
                Err(error) => assert!(matches!(error, ApprovalError::Expired), "{error}"),
            }
        }
    });
}

fn make_newer(file: &Path) {
    let old = text(file);
    let mark = [".v1", r#""log_version":"1"#, r#""version":1"#].into_iter().find(|mark| old.contains(mark));
    fs::write(file, old.replace(mark.unwrap(), &mark.unwrap().replace('1', "99"))).unwrap();
}

#[test]
fn a_newer_file_is_refused_by_name_and_left_as_it_is() {
    let approve = "approve --approver-key issuer.key --trusted-root issuer.pub --yes --pending FILE";
    each_release(|lab| {
        for (pattern, command) in [
            ("proof.json", VERIFY),
            ("state/receipts/receipts.checkpoint.json", "receipts verify"),
            ("state/receipts/receipts.checkpoint.json", SERVE),
            ("state/middleware/floors/*.json", SERVE),
            ("state/middleware/replay/gaps.json", SERVE),
            ("state/events/box.jsonl", "events"),
            (".tenuo/approvals/pending/*.json", "holder pending"),
            (".tenuo/approvals/pending/*.json", approve),
        ] {
            let (file, old) = (only(lab, pattern), text(only(lab, pattern)));
            make_newer(&file);
            let newer = text(&file);
            lab.agent(&command.replace("FILE", file.to_str().unwrap())).start().wait_for(UPGRADE).wait();
            assert_eq!(text(&file), newer, "{pattern}");
            fs::write(file, old).unwrap();
        }
    });
}

#[test]
fn a_newer_receipt_is_refused_by_name() {
    each_release(|lab| {
        let key = secret(lab, "state/middleware/receipt.key");
        for (receipt_version, label) in [(1, "tenuo-agent/2?seq=1"), (2, "")] {
            let mut content = ReceiptPayload::deny_before_pop(NO_CHAIN.into(), "request", 0, "", "test");
            content.authorizer_id = Some(label.into());
            let mut receipt = tenuo::receipt::Receipt::create(&content, &key).unwrap();
            receipt.receipt_version = receipt_version;
            let mut bytes = Vec::new();
            ciborium::into_writer(&receipt, &mut bytes).unwrap();
            lab.write("state/receipts/receipts.jsonl", const_hex::encode(bytes) + "\n");
            let report: Value = lab.agent("receipts verify --format json").run().expect_status(1).json();
            assert!(report["fault"]["problem"].as_str().unwrap().contains(UPGRADE), "{report}");
            lab.agent(SERVE).start().wait_for(UPGRADE);
        }
    });
}
