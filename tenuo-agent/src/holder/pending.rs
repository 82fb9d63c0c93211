//! The record of a call that waits for approval.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::{Value, json};
use tenuo::ApprovalRequest;

use crate::text::Printable;
use crate::warrant::Chain;

const VERSION: u32 = 1;

/// A sandbox writes this, so an approver believes only what `request` and `warrant` prove together.
///
/// It is tenuo-openshell's record, with `version` and `approved_by` added.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pending {
    #[serde(default, deserialize_with = "known_version")]
    pub version: u32,
    pub request_hash: String,
    pub tool: String,
    pub arguments: Value,
    pub requested_at: u64,
    pub request: ApprovalRequest,
    pub warrant: String,
    /// The keys whose approvals are installed. Filled in for a listing.
    #[serde(default)]
    pub approved_by: Vec<String>,
}

impl Pending {
    pub(super) fn new(request: ApprovalRequest, chain: &Chain) -> Self {
        Self {
            version: VERSION,
            request_hash: const_hex::encode(request.request_hash),
            tool: request.tool.clone(),
            arguments: json!(request.args),
            requested_at: super::now(),
            request,
            warrant: chain.encoded().into(),
            approved_by: Vec::new(),
        }
    }

    pub fn is_approved(&self) -> bool {
        self.approved_by.len() >= self.request.min_approvals as usize
    }
}

fn known_version<'de, D: Deserializer<'de>>(number: D) -> Result<u32, D::Error> {
    let version = Some(u32::deserialize(number)?).filter(|version| *version <= VERSION);
    version.ok_or_else(|| de::Error::custom("upgrade this program to read the record of a newer tenuo-agent"))
}

impl fmt::Display for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { request_hash, tool, arguments, .. } = self;
        let (got, need) = (self.approved_by.len(), self.request.min_approvals);
        Printable(format!("{request_hash}  {tool}  {arguments}  {got} of {need} approvals")).fmt(f)
    }
}
