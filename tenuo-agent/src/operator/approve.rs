//! Turns a sandbox's record of a held call into something that an approver can trust and sign.

use std::fmt;
use std::time::Duration;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use serde_json::value::RawValue;
use tenuo::{ApprovalRequest, PublicKey, SigningKey};

use crate::holder::Pending;
use crate::keys;
use crate::mcp::Arguments;
use crate::text::Printable;
use crate::warrant::{Chain, ChainError, InvalidChain, TooCostly, check_call};

const MIN_PREFIX: usize = 8;
/// Our holder keeps far fewer.
const MAX_RECORDS: usize = 1024;
const MAX_RECORD_BYTES: usize = 1 << 20;
const MAX_SHOWN: usize = 100;

#[derive(Debug, thiserror::Error)]
pub enum ApproveError {
    #[error("this is not the output of `holder pending --json`")]
    Listing(#[from] serde_json::Error),
    #[error("the sandbox lists more than {MAX_RECORDS} waiting calls; empty its folder of pending calls")]
    TooMany,
    #[error("the sandbox lists a call that is larger than any that could be signed")]
    TooLarge,
    #[error(transparent)]
    Cost(#[from] TooCostly),
    #[error("give at least {MIN_PREFIX} hex digits of the request's hash")]
    ShortPrefix,
    #[error("no call is waiting for approval")]
    NonePending,
    #[error("no waiting call has a hash that starts with {0}; make the call again to renew its request")]
    NoSuchRequest(String),
    #[error("several calls match; choose one with --request. The sandbox lists them as:\n{0}")]
    Several(String),
    #[error("the record's warrant cannot be read")]
    Chain(#[from] ChainError),
    #[error("the record's warrant does not verify to a trusted root")]
    Untrusted(#[source] InvalidChain),
    #[error("the record shows another call or warrant than its hash stands for, so it has been altered")]
    Altered,
    #[error("the warrant does not allow this call, with or without approval")]
    Outside(#[source] tenuo::Error),
    #[error("key {0} is not one of this warrant's approvers")]
    NotApprover(String),
    #[error("cannot sign the approval: {0}")]
    Sign(String),
}

/// Records that are still text. Read, one takes many times its size, so they are read one at a time.
#[derive(Debug)]
pub struct Listing(Vec<Box<RawValue>>);

/// Reads a list of records, or the file of one.
pub fn parse_listing(text: &str) -> Result<Listing, ApproveError> {
    if text.trim_start().starts_with('{') {
        return Ok(Listing(vec![serde_json::from_str(text)?]));
    }
    if serde_json::from_str::<Vec<IgnoredAny>>(text)?.len() > MAX_RECORDS {
        return Err(ApproveError::TooMany);
    }
    Ok(Listing(serde_json::from_str(text)?))
}

/// The record whose hash starts with `prefix`, or else the only one that still lacks approvals.
pub fn choose(listing: Listing, prefix: Option<&str>) -> Result<Pending, ApproveError> {
    let prefix = prefix.map(|prefix| prefix.trim().to_ascii_lowercase());
    if prefix.as_ref().is_some_and(|prefix| prefix.len() < MIN_PREFIX) {
        return Err(ApproveError::ShortPrefix);
    }
    let (mut chosen, mut lines) = (None, Vec::new());
    for text in listing.0 {
        let record = read_record(text.get())?;
        if prefix.as_ref().map_or(!record.is_approved(), |prefix| record.request_hash.starts_with(prefix)) {
            lines.push(format!("{record:.200}"));
            chosen = Some(record);
        }
        if lines.len() == MAX_SHOWN {
            break;
        }
    }
    if lines.len() > 1 {
        return Err(ApproveError::Several(lines.join("\n")));
    }
    chosen.ok_or(prefix.map_or(ApproveError::NonePending, ApproveError::NoSuchRequest))
}

fn read_record(text: &str) -> Result<Pending, ApproveError> {
    #[derive(Deserialize)]
    struct Outline<'a> {
        #[serde(borrow)]
        arguments: &'a RawValue,
        #[serde(borrow)]
        request: Request<'a>,
    }
    #[derive(Deserialize)]
    struct Request<'a> {
        #[serde(borrow)]
        args: &'a RawValue,
    }

    let Outline { arguments, request } = serde_json::from_str(text)?;
    let can_be_signed = |json: &RawValue| tenuo::meta_envelope::args_from_json(json.get()).is_ok();
    if text.len() > MAX_RECORD_BYTES || !can_be_signed(arguments) || !can_be_signed(request.args) {
        return Err(ApproveError::TooLarge);
    }
    Ok(serde_json::from_str(text)?)
}

/// A call whose hash is known to cover exactly the tool and arguments that are shown, under a trusted
/// warrant that names the approver.
#[derive(Debug)]
pub struct Review<'a> {
    request: ApprovalRequest,
    chain: Chain,
    approver: &'a SigningKey,
}

impl<'a> Review<'a> {
    pub fn new(record: Pending, roots: &[PublicKey], approver: &'a SigningKey) -> Result<Self, ApproveError> {
        let chain = Chain::decode(record.warrant.as_bytes())?;
        chain.verify(roots).map_err(ApproveError::Untrusted)?;
        let (request, leaf) = (record.request, chain.leaf());
        let honest = request.matches_warrant(leaf).unwrap_or(false)
            && record.request_hash == const_hex::encode(request.request_hash)
            && record.tool == request.tool;
        if !honest {
            return Err(ApproveError::Altered);
        }
        let arguments: Arguments = request.args.clone().into_iter().collect();
        check_call(leaf, leaf.approval_gate_map().ok().flatten().as_ref(), &request.tool, &arguments)?;
        leaf.check_constraints(&request.tool, &arguments).map_err(ApproveError::Outside)?;
        if !request.required_approvers.contains(&approver.public_key()) {
            return Err(ApproveError::NotApprover(keys::to_hex(&approver.public_key())));
        }
        Ok(Self { request, chain, approver })
    }

    pub fn request(&self) -> &ApprovalRequest {
        &self.request
    }

    /// The approval, encoded. It is good for one call, for `ttl` or until the warrant expires.
    pub fn sign(&self, name: &str, ttl: Duration) -> Result<String, ApproveError> {
        let id = format!("tenuo-agent:{name}");
        let approval = tenuo::sdk::approve_request(&self.request, self.chain.leaf(), self.approver, id, ttl)
            .map_err(|error| ApproveError::Sign(error.to_string()))?;
        tenuo::meta_envelope::encode_approval(&approval)
            .map_err(|error| ApproveError::Sign(error.to_string()))
    }
}

/// Names and values are in JSON, so that none can pass for another line, type or argument.
impl fmt::Display for Review<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ApprovalRequest { tool, args, request_hash, min_approvals, required_approvers, .. } =
            &self.request;
        writeln!(f, "request   {}", const_hex::encode(request_hash))?;
        writeln!(f, "warrant   {}", self.chain.leaf().id())?;
        writeln!(f, "holder    {}", keys::to_hex(self.chain.leaf().authorized_holder()))?;
        writeln!(f, "needs     {min_approvals} of {} approvers", required_approvers.len())?;
        // The issuer's own note for approvers, which `matches_warrant` has checked.
        if self.request.message != tenuo::resolve_approval_required_message(tool, None) {
            writeln!(f, "note      {}", Printable(&self.request.message))?;
        }
        write!(f, "tool      {}", Printable(json!(tool)))?;
        for (name, value) in args {
            write!(f, "\nargument  {} = {}", Printable(json!(name)), Printable(json!(value)))?;
        }
        Ok(())
    }
}
