//! What a hostile holder can send. It has a real warrant for any arguments, and adds links of its own.

use std::time::Duration;

use serde_json::{Value, json};
use tenuo::constraints::{CelConstraint, Constraint, ConstraintSet, Exact, OneOf, Pattern};
use tenuo::{ApprovalGateMap, ConstraintValue, SigningKey, ToolApprovalGate, Warrant, meta_envelope};
use tenuo_agent::clock::unix_now;

pub const TOOL: &str = "read_logs";
pub const GATED_TOOL: &str = "restart_service";
/// Clears a terminal in two ways, turns the line around, starts a new one, and is markup.
pub const TEXT: &str = "\x1b[2J\u{9b}2J\u{202e}\n<script>";

const INVALID: &str = "tenuo_invalid_request";
const OUTSIDE: &str = "tenuo_constraint_denied";
/// Unoptimised, a regex is some fifty times slower.
const LONG_MATCH: usize = if cfg!(debug_assertions) { 1000 } else { 60_000 };

/// One kind of request.
pub struct Input {
    pub name: &'static str,
    /// The reason code, or `allow`, while the sandbox is within its rate.
    pub answer: &'static str,
    /// Part of the denial's sentence.
    pub detail: &'static str,
    /// Whether each request must be made anew.
    pub is_fresh: bool,
    pub make: fn(&Holder, usize) -> Vec<u8>,
}

#[rustfmt::skip]
pub const INPUTS: &[Input] = &[
    same("valid calls", "allow", "", |holder, _| holder.plain(TOOL)),
    same("approval requests", "tenuo_approval_required", "", |holder, _| holder.plain(GATED_TOOL)),
    same("an oversized body", INVALID, "larger than 256 KiB", |_, _| vec![b' '; 300_000]),
    same("deep JSON", INVALID, "nested at most", |_, _| vec![b'['; 250_000]),
    same("deep arguments", INVALID, "8 levels", |holder, _| {
        holder.altered("/params/arguments/x", (0..100).fold(json!(1), |inner, _| json!([inner])))
    }),
    same("a deep value in a warrant", INVALID, "nested too deeply", |holder, _| {
        let list = ConstraintValue::List(vec![ConstraintValue::Integer(1); 20_000]);
        holder.under(Exact::new((0..200).fold(list, |inner, _| ConstraintValue::List(vec![inner]))), "a")
    }),
    same("an oversized chain", INVALID, "64 KiB", |holder, _| {
        holder.altered("/params/_meta/tenuo/warrant", "A".repeat(200_000).into())
    }),
    fresh("fresh chains", "allow", "", |holder, _| holder.under(Exact::new("a"), "a")),
    fresh("fresh chains of 64 links", "allow", "", |holder, _| {
        holder.call(&holder.extend(&holder.long, ConstraintSet::new()), TOOL, &json!({}))
    }),
    fresh("fresh chains that fill the cache", OUTSIDE, "", |holder, _| {
        let tiny = ConstraintValue::Object([(String::new(), ConstraintValue::Null)].into());
        holder.under(OneOf::from_values(vec![tiny; 4000]), "a")
    }),
    fresh("fresh regexes", "allow", "", |holder, serial| holder.under(regex(&format!(r"\w{{1,64}}|{serial}")), "a")),
    same("a regex within the limits", OUTSIDE, "", |holder, _| {
        holder.under(regex("[ab]*a[ab]{400}c[cd]"), &noise(LONG_MATCH))
    }),
    same("a regex past the limits", INVALID, "too long to hold", |holder, _| {
        holder.under(regex("[ab]*a[ab]{4000}c[cd]"), &noise(60_000))
    }),
    same("a glob past the limits", INVALID, "too long to hold", |holder, _| {
        holder.under(glob(&format!("*{}b", "a".repeat(20_000))), &"a".repeat(60_000))
    }),
    same("a glob of many stars", INVALID, "more than 64 `*`", |holder, _| {
        holder.under(glob(&"*a".repeat(11_000)), &"a".repeat(60_000))
    }),
    same("CEL", OUTSIDE, "not recognized", |holder, _| {
        holder.under(CelConstraint::new("value.all(a, value.all(b, value.all(c, true)))"), "a")
    }),
    same("names that nearly collide", "allow", "", |holder, _| {
        let arguments = (0..250).map(|number| (format!("{}{number}", "é".repeat(120)), 1)).collect();
        holder.call(&holder.chain, TOOL, &arguments)
    }),
    same("escape sequences in a tool's name", INVALID, "control characters", |holder, _| holder.plain(TEXT)),
];

const fn same(
    name: &'static str,
    answer: &'static str,
    detail: &'static str,
    make: fn(&Holder, usize) -> Vec<u8>,
) -> Input {
    Input { name, answer, detail, is_fresh: false, make }
}

const fn fresh(
    name: &'static str,
    answer: &'static str,
    detail: &'static str,
    make: fn(&Holder, usize) -> Vec<u8>,
) -> Input {
    Input { is_fresh: true, ..same(name, answer, detail, make) }
}

pub struct Holder {
    pub key: SigningKey,
    /// What the issuer gave.
    pub chain: Vec<Warrant>,
    /// The same, with all links but one that a chain may have.
    long: Vec<Warrant>,
}

impl Holder {
    /// The issuer is also the approver.
    pub fn new(issuer: &SigningKey) -> Self {
        let (key, mut gates) = (SigningKey::generate(), ApprovalGateMap::new());
        gates.insert(GATED_TOOL.into(), ToolApprovalGate::whole_tool());
        let root = Warrant::builder()
            .capability(TOOL, ConstraintSet::new())
            .capability(GATED_TOOL, ConstraintSet::new())
            .required_approvers(vec![issuer.public_key()])
            .extension(tenuo::APPROVAL_GATE_EXTENSION_KEY, tenuo::encode_approval_gate_map(&gates).unwrap())
            .holder(key.public_key())
            .ttl(Duration::from_secs(3000));
        let mut holder = Self { key, chain: vec![root.build(issuer).unwrap()], long: Vec::new() };
        holder.long =
            (0..62).fold(holder.chain.clone(), |chain, _| holder.extend(&chain, ConstraintSet::new()));
        holder
    }

    /// A signed call with a short argument.
    pub fn plain(&self, tool: &str) -> Vec<u8> {
        self.call(&self.chain, tool, &json!({"x": "a"}))
    }

    /// The same, with something replaced after signing.
    pub fn altered(&self, pointer: &str, value: Value) -> Vec<u8> {
        let mut call: Value = serde_json::from_slice(&self.plain(TOOL)).unwrap();
        *call.pointer_mut(pointer).unwrap() = value;
        call.to_string().into()
    }

    /// A call under a new link that constrains its argument.
    fn under(&self, constraint: impl Into<Constraint>, argument: &str) -> Vec<u8> {
        let mut constraints = ConstraintSet::new();
        constraints.insert("x", constraint);
        self.call(&self.extend(&self.chain, constraints), TOOL, &json!({ "x": argument }))
    }

    fn extend(&self, chain: &[Warrant], constraints: ConstraintSet) -> Vec<Warrant> {
        let link = chain.last().unwrap().attenuate().tool(TOOL, constraints).holder(self.key.public_key());
        [chain, &[link.build(&self.key).unwrap()]].concat()
    }

    fn call(&self, chain: &[Warrant], tool: &str, arguments: &Value) -> Vec<u8> {
        let meta = meta_envelope::sign_meta(chain, &self.key, tool, &arguments.to_string(), unix_now(), &[]);
        let params =
            json!({"name": tool, "arguments": arguments, "_meta": {"tenuo": meta.unwrap().to_json()}});
        json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).to_string().into()
    }
}

/// The sender does not compile it.
fn regex(pattern: &str) -> Constraint {
    Constraint::Regex(serde_json::from_value(json!({ "pattern": pattern })).unwrap())
}

pub fn glob(pattern: &str) -> Constraint {
    Pattern::new(pattern).unwrap().into()
}

/// Letters in which a lazy automaton meets a new state at each step.
fn noise(length: usize) -> String {
    let states = std::iter::successors(Some(1u64), |it| Some(it.wrapping_mul(6_364_136_223_846_793_005) + 1));
    states.take(length).map(|it| if it >> 63 == 0 { 'a' } else { 'b' }).collect()
}
