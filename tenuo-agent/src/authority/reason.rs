//! Why a request is denied. `docs/reason-codes.md` says what to do about each reason.

use std::borrow::Cow;
use std::fmt;

use tenuo::ErrorCode;

use crate::mcp::Malformed;
use crate::warrant::TooCostly;

macro_rules! reasons {
    ($($name:ident = $code:literal,)*) => {
        /// What OpenShell passes on to the sandbox as `reason_code`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Reason { $($name,)* }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$name => $code,)* }
            }
        }
    };
}

reasons! {
    MissingWarrant = "tenuo_missing_warrant",
    InvalidRequest = "tenuo_invalid_request",
    DestinationDenied = "tenuo_destination_denied",
    UntrustedIssuer = "tenuo_untrusted_issuer",
    ToolDenied = "tenuo_tool_denied",
    ConstraintDenied = "tenuo_constraint_denied",
    Expired = "tenuo_expired",
    Revoked = "tenuo_revoked",
    InvalidPop = "tenuo_invalid_pop",
    InvalidAuthority = "tenuo_invalid_authority",
    ApprovalRequired = "tenuo_approval_required",
    ApprovalReplayed = "tenuo_approval_replayed",
    PopReplayed = "tenuo_pop_replayed",
    PathUnproven = "tenuo_path_unproven",
    RateLimited = "tenuo_rate_limited",
    VerifierFailed = "tenuo_verifier_failed",
    ResultTooLarge = "tenuo_result_too_large",
    ResultUnmeasurable = "tenuo_result_unmeasurable",
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Denial {
    pub reason: Reason,
    /// The finer code in the receipt: Tenuo's own where it has one.
    pub code: &'static str,
    /// A sentence for the operator. It holds nothing from the request.
    pub detail: Cow<'static, str>,
}

impl Denial {
    pub fn new(reason: Reason, code: &'static str, detail: impl Into<Cow<'static, str>>) -> Self {
        Self { reason, code, detail: detail.into() }
    }

    pub fn invalid(detail: impl Into<Cow<'static, str>>) -> Self {
        Self::new(Reason::InvalidRequest, "invalid-request", detail)
    }

    /// The middleware cannot vouch for any answer.
    pub fn failed(code: &'static str, detail: &'static str) -> Self {
        Self::new(Reason::VerifierFailed, code, detail)
    }
}

impl From<Malformed> for Denial {
    fn from(malformed: Malformed) -> Self {
        Self::invalid(malformed.to_string())
    }
}

impl From<TooCostly> for Denial {
    fn from(limit: TooCostly) -> Self {
        Self::invalid(limit.to_string())
    }
}

impl From<tenuo::Error> for Denial {
    fn from(error: tenuo::Error) -> Self {
        error.code().into()
    }
}

impl From<ErrorCode> for Denial {
    fn from(code: ErrorCode) -> Self {
        use ErrorCode::*;
        let reason = match code {
            UntrustedRoot => Reason::UntrustedIssuer,
            ToolNotAuthorized | ReservedToolName => Reason::ToolDenied,
            ConstraintViolation | UnknownConstraintType => Reason::ConstraintDenied,
            WarrantExpired | WarrantNotYetValid | IssuedInFuture | TTLExceeded => Reason::Expired,
            WarrantRevoked | SRLInvalid | SRLVersionRollback | SRLContentChanged => Reason::Revoked,
            PopSignatureInvalid | PopExpired | PopChallengeInvalid => Reason::InvalidPop,
            ApprovalRequired | InsufficientApprovals => Reason::ApprovalRequired,
            // What is left is a fault of the chain, its proof or its approvals.
            _ => Reason::InvalidAuthority,
        };
        Self::new(reason, code.name(), code.description())
    }
}
