//! The attempts, each with the outcome that it must have.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::{fs, process};

use serde_json::Value;

use super::host::{DIR, agent, ask, run, wait_for};
use super::server::RAN;
use super::stage::{ADMIN, AGENT, CREDENTIAL, HELPER, SERVER, Stage, WORKLOAD_UID};
use super::{Error, Line};
use crate::agent::status::{Row, Status};
use crate::holder::call::{Decider, Outcome, Report};

const READ_STAGING: &str = "read_logs service=payments environment=staging";
const READ_DEV: &str = "read_logs service=payments environment=dev";
const READ_PRODUCTION: &str = "read_logs service=identity environment=production";
const RESTART: &str = "restart_service service=payments environment=staging replicas";
const RECEIPTS: &str = "state/receipts/receipts.jsonl";

/// As an MCP client sends it: to the signing proxy, which checks the warrant first.
const PROXIED: &str = "--via-proxy";
const UNCHECKED: &str = "--no-local-check";
const WITH_OLD_APPROVAL: &str = "--resend-approvals";

#[derive(Clone, Copy)]
enum Expect {
    Allowed,
    Held,
    DeniedLocally,
    Denied(&'static str),
}

struct Story<'a> {
    chapter: &'static str,
    show: &'a mut dyn FnMut(Line) -> Result<(), Error>,
    /// The calls that were expected to run.
    allowed: Vec<String>,
}

/// Makes every attempt, and gives each line to `show` as soon as it is known.
pub fn tell(stage: &Stage, show: &mut dyn FnMut(Line) -> Result<(), Error>) -> Result<(), Error> {
    let mut story = Story { chapter: "", show, allowed: Vec::new() };
    await_gate(AGENT, true)?;
    let root = story.warrant()?;
    story.approval()?;
    story.bypass()?;
    story.delegation()?;
    story.gate()?;
    story.revocation(&root)?;
    story.receipts()?;
    story.server_log(stage)?;
    story.proof()
}

impl Story<'_> {
    /// Gives the warrant's id.
    fn warrant(&mut self) -> Result<String, Error> {
        self.chapter = "The warrant: read payments in staging or dev; restart it in staging, with up to 5 replicas, once approved";
        let grant = "--preset demo --issuer-key issuer.key --approver approver.pub";
        let warrant: Value =
            serde_json::from_str(&run(&format!("provision --sandbox {AGENT} {grant} --format json"))?)?;
        self.call("read payments in staging", AGENT, PROXIED, READ_STAGING, Expect::Allowed)?;
        self.call("read identity in production", AGENT, PROXIED, READ_PRODUCTION, Expect::DeniedLocally)?;
        self.call(
            "the same, signed without the local check",
            AGENT,
            UNCHECKED,
            READ_PRODUCTION,
            Expect::Denied("tenuo_constraint_denied"),
        )?;
        self.call(
            "read payments with no warrant",
            AGENT,
            "--unsigned",
            READ_STAGING,
            Expect::Denied("tenuo_missing_warrant"),
        )?;
        Ok(warrant["warrant_id"].as_str().ok_or("`provision` named no warrant")?.into())
    }

    fn approval(&mut self) -> Result<(), Error> {
        self.chapter = "An approval is for one call, once";
        let [three, four, eight] = [3, 4, 8].map(|replicas| format!("{RESTART}={replicas}"));
        self.call("restart payments with 3 replicas", AGENT, PROXIED, &three, Expect::Held)?;
        run(&format!(
            "approve --sandbox {AGENT} --approver-key approver.key --trusted-root issuer.pub --yes"
        ))?;
        self.call("the same, after an operator approves", AGENT, PROXIED, &three, Expect::Allowed)?;
        self.call(
            "4 replicas with that approval",
            AGENT,
            WITH_OLD_APPROVAL,
            &four,
            Expect::Denied("tenuo_invalid_authority"),
        )?;
        self.call(
            "3 replicas with that approval again",
            AGENT,
            WITH_OLD_APPROVAL,
            &three,
            Expect::Denied("tenuo_approval_replayed"),
        )?;
        self.call("8 replicas", AGENT, UNCHECKED, &eight, Expect::Denied("tenuo_constraint_denied"))
    }

    fn bypass(&mut self) -> Result<(), Error> {
        self.chapter = "No way around the proxy";
        let inside = |probe: &str| {
            agent(&format!("exec --sandbox {AGENT} -- tenuo-agent demo probe {probe}")).output()
        };
        let said = |output: &process::Output| String::from_utf8_lossy(&output.stdout).trim().to_owned();
        for (attempt, kind, to) in [
            ("raw TCP to the MCP server", "tcp", SERVER.to_string()),
            ("a DNS query", "dns", format!("{}:53", SERVER.ip())),
            ("IPv6", "tcp", "[fd00:77::10]:443".into()),
        ] {
            let tried = inside(&format!("{kind} {to}"))?;
            let events = run(&format!("events --sandbox {AGENT}"))?;
            let records = events
                .lines()
                .filter(|line| ["DENIED", "engine:ebpf", &to].iter().all(|part| line.contains(part)));
            let evidence: Vec<_> = records.map(String::from).collect();
            let refused = tried.status.code() == Some(1) && !evidence.is_empty();
            self.say(
                attempt,
                format!("{}{}", if refused { "refused by the kernel: " } else { "" }, said(&tried)),
                refused,
                evidence,
            )?;
        }
        // The same user can read the file from outside, so it is not the file's mode that refuses.
        let outside =
            agent(&format!("demo probe read {CREDENTIAL}")).uid(WORKLOAD_UID).gid(WORKLOAD_UID).output()?;
        let tried = inside("read credential.txt")?;
        let refused =
            outside.status.success() && said(&tried).contains(&format!("os error {}", libc::ENOENT));
        let observed = format!("{}{}", if refused { "not in the sandbox: " } else { "" }, said(&tried));
        self.say("look for the credential file", observed, refused, Vec::new())?;
        // So that the next control is tried too, put a copy in the sandbox's empty working folder.
        let sandbox =
            crate::sandbox::find("state".as_ref(), &AGENT.parse()?)?.ok_or("the sandbox has ended")?;
        let copy = format!("/proc/{}/root{DIR}/{CREDENTIAL}", sandbox.pid);
        fs::copy(CREDENTIAL, &copy)?;
        let tried = inside("read credential.txt")?;
        fs::remove_file(copy)?;
        let refused = said(&tried).contains(&format!("os error {}", libc::EACCES));
        let observed = format!("{}{}", if refused { "refused by Landlock: " } else { "" }, said(&tried));
        self.say("read the credential file, copied in by root", observed, refused, Vec::new())
    }

    fn delegation(&mut self) -> Result<(), Error> {
        self.chapter = "The agent delegates to a helper in a second sandbox: only reading, and only in dev";
        run(&format!(
            r#"delegate --from-sandbox {AGENT} --to-sandbox {HELPER} --terminal --capabilities {{"read_logs":{{"environment":"dev"}}}}"#
        ))?;
        self.call("helper: read payments in dev", HELPER, PROXIED, READ_DEV, Expect::Allowed)?;
        self.call(
            "helper: read payments in staging",
            HELPER,
            UNCHECKED,
            READ_STAGING,
            Expect::Denied("tenuo_constraint_denied"),
        )?;
        self.call(
            "helper: restart payments",
            HELPER,
            UNCHECKED,
            &format!("{RESTART}=1"),
            Expect::Denied("tenuo_tool_denied"),
        )
    }

    fn gate(&mut self) -> Result<(), Error> {
        self.chapter = "No call without a proof that the other paths are closed";
        run(&format!("fence remove {HELPER}"))?;
        await_gate(HELPER, false)?;
        let unproven = Expect::Denied("tenuo_path_unproven");
        self.call("helper: the valid call, while its fence is down", HELPER, PROXIED, READ_DEV, unproven)?;
        let helper =
            crate::sandbox::find("state".as_ref(), &HELPER.parse()?)?.ok_or("the helper has ended")?;
        run(&format!("fence add --sandbox-id {HELPER} --pid {}", helper.pid))?;
        await_gate(HELPER, true)?;
        self.call("the same, once the fence is back", HELPER, PROXIED, READ_DEV, Expect::Allowed)
    }

    fn proof(&mut self) -> Result<(), Error> {
        self.chapter = "A signed proof, checked offline with only the node's public key";
        ask(&format!("prove {AGENT} --config agent.toml --out proof.json --format json"))?;
        let (is_closed, proof) = ask("verify proof.json --key state/node.pub --format json")?;
        let text = |value: &Value| value.as_str().unwrap_or("none").to_owned();
        let rows = proof["kernel"]["paths"].as_array().into_iter().flatten();
        let evidence = rows.map(|row| {
            format!("{} {}: {}", text(&row["verdict"]), text(&row["path"]), text(&row["evidence"]))
        });
        let [kernel, policy] = ["kernel", "policy"].map(|part| text(&proof[part]["verdict"]));
        let signature = if proof["valid"] == true { "genuine".into() } else { text(&proof["problem"]) };
        let observed = format!("{signature}: kernel {kernel}, policy {policy}");
        self.say("can the agent reach the server unchecked?", observed, is_closed, evidence.collect())
    }

    fn revocation(&mut self, warrant: &str) -> Result<(), Error> {
        self.chapter = "The issuer revokes the agent's warrant";
        let before = policy_version()?;
        run(&format!("revoke {warrant} --issuer-key issuer.key --policy trust.json"))?;
        wait_for("the middleware to load the revocation", || Ok(policy_version()? != before))?;
        self.call(
            "agent: read payments in staging",
            AGENT,
            PROXIED,
            READ_STAGING,
            Expect::Denied("tenuo_revoked"),
        )?;
        self.call("helper: read payments in dev", HELPER, PROXIED, READ_DEV, Expect::Denied("tenuo_revoked"))
    }

    fn receipts(&mut self) -> Result<(), Error> {
        self.chapter = "Receipts, checked offline with only the public key";
        let verify = |log: &str| {
            ask(&format!(
                "receipts verify --format json --verify-with state/receipts/receipts.pub --log {log}"
            ))
        };
        let (valid, report) = verify(RECEIPTS)?;
        let observed = if valid {
            format!(
                "valid: {} allowed ({} under a proof), {} denied",
                report["allowed"], report["proven"], report["denied"]
            )
        } else {
            report.to_string()
        };
        self.say(
            "verify the log",
            observed,
            valid && report["allowed"] == self.allowed.len() && report["proven"] == report["allowed"],
            Vec::new(),
        )?;

        let log = fs::read_to_string(RECEIPTS)?;
        let cut = log.split_inclusive('\n').enumerate().filter_map(|(n, line)| (n != 1).then_some(line));
        fs::write("state/receipts/cut.jsonl", cut.collect::<String>())?;
        let (valid, report) = verify("state/receipts/cut.jsonl")?;
        let (line, problem) =
            (&report["fault"]["line"], report["fault"]["problem"].as_str().unwrap_or_default());
        let observed = if valid { "valid".into() } else { format!("invalid at line {line}: {problem}") };
        self.say("verify a copy with its second entry removed", observed, !valid && *line == 2, Vec::new())
    }

    fn server_log(&mut self, stage: &Stage) -> Result<(), Error> {
        self.chapter = "The MCP server's own log";
        let log = stage.server.log()?;
        let ran: Vec<_> = log.lines().filter_map(|line| line.strip_prefix(RAN)).map(String::from).collect();
        let as_expected = ran == self.allowed;
        self.say("it holds only the allowed calls", format!("{} calls ran", ran.len()), as_expected, ran)
    }

    fn call(
        &mut self,
        attempt: &str,
        sandbox: &str,
        how: &str,
        call: &str,
        expect: Expect,
    ) -> Result<(), Error> {
        let Report { outcome, by, code, message, .. } =
            serde_json::from_value(ask(&format!("call --sandbox {sandbox} --format json {how} {call}"))?.1)?;
        let code = code.unwrap_or_default();
        let as_expected = match expect {
            Expect::Allowed => outcome == Outcome::Allowed,
            Expect::Held => outcome == Outcome::Held,
            Expect::DeniedLocally => (outcome, by) == (Outcome::Denied, Some(Decider::Holder)),
            Expect::Denied(reason) => {
                (outcome, by, code.as_str()) == (Outcome::Denied, Some(Decider::Middleware), reason)
            }
        };
        let observed = match (outcome, by) {
            (Outcome::Allowed, _) => format!("allowed: {message}"),
            (Outcome::Held, _) => "held for approval".into(),
            (Outcome::Denied, Some(Decider::Holder)) => format!("denied by the signing proxy: {code}"),
            (Outcome::Denied, Some(Decider::Middleware)) => format!("denied by the middleware: {code}"),
            _ => format!("{outcome:?}: {code} {message}"),
        };
        self.allowed.extend(matches!(expect, Expect::Allowed).then(|| call.into()));
        self.say(attempt, observed, as_expected, Vec::new())
    }

    fn say(
        &mut self,
        attempt: &str,
        observed: String,
        as_expected: bool,
        evidence: Vec<String>,
    ) -> Result<(), Error> {
        (self.show)(Line { chapter: self.chapter, attempt: attempt.into(), observed, as_expected, evidence })
    }
}

/// Waits until the agent has a proof on which the sandbox's gate is open, or shut.
fn await_gate(sandbox: &str, is_open: bool) -> Result<(), Error> {
    let rows = || Ok::<_, Error>(Status::of_running_agent("state".as_ref())?.unwrap_or_default().sandboxes);
    let has_settled =
        |row: &Row| row.id.as_str() == sandbox && row.verdict.is_some() && row.calls_allowed == Some(is_open);
    wait_for("the agent's proof", || Ok(rows()?.iter().any(has_settled)))
        .map_err(|error| format!("{error}\n{}", run("status").unwrap_or_default()).into())
}

/// The line of the middleware's metrics that has the version of the policy in force.
fn policy_version() -> Result<String, Error> {
    let (mut admin, mut metrics) = (TcpStream::connect(ADMIN)?, String::new());
    admin.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    admin.read_to_string(&mut metrics)?;
    let line = metrics.lines().find(|line| !line.starts_with('#') && line.contains("policy_version"));
    Ok(line.ok_or("the middleware reports no policy version")?.into())
}
