//! Who is calling, by the extension JWT that OpenShell's gateway signed.

use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tonic::{Request, Status};

use super::Credentials;
use super::proto::RequestContext;
use crate::sandbox_id::SandboxId;

pub const TOKEN_TYPE: &str = "openshell-ext+jwt";
pub const MAX_LIFETIME_SECS: i64 = 3600;

const CLOCK_TOLERANCE_SECS: i64 = 30;
const MAX_TOKEN_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Caller {
    Gateway,
    Supervisor(SandboxId),
    /// Under `--insecure-dev`, where any caller may act as either.
    Unchecked,
}

impl Caller {
    /// Who sent a request, as the transport found.
    pub fn of<T>(request: &mut Request<T>) -> Result<Self, Status> {
        request.extensions_mut().remove().ok_or_else(|| Status::unauthenticated("the caller is unknown"))
    }

    /// Only a sandbox's own supervisor may ask about its traffic.
    pub fn speaks_for(&self, context: &RequestContext) -> Result<(), Status> {
        let is = |id: &SandboxId| {
            id.as_str() == context.sandbox_id
                || context.sandbox_id.parse().is_ok_and(|it: SandboxId| it == *id)
        };
        match self {
            Self::Unchecked => Ok(()),
            Self::Supervisor(id) if is(id) => Ok(()),
            _ => Err(Status::permission_denied("the token is not that of this sandbox's supervisor")),
        }
    }
}

/// A connection repeats its token for minutes, so the signature is verified once and the times always.
#[derive(Default)]
pub struct LastToken(Mutex<Option<Verified>>);

struct Verified {
    token: String,
    caller: Caller,
    issued_at: i64,
    expires_at: i64,
}

#[derive(Serialize, Deserialize)]
pub struct Claims {
    pub iss: String,
    pub aud: String,
    pub sub: String,
    pub iat: i64,
    pub exp: i64,
    pub jti: String,
    pub caller_kind: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<SandboxId>,
}

pub fn issuer(gateway_id: &str) -> String {
    format!("openshell-gateway:{gateway_id}")
}

/// Checks tokens.
pub struct Callers {
    key: DecodingKey,
    validation: Validation,
    issuer: String,
    audience: String,
    key_id: Option<String>,
}

impl Callers {
    pub fn new(credentials: &Credentials, audience: &str) -> Self {
        let mut validation = Validation::new(Algorithm::EdDSA);
        (validation.validate_exp, validation.validate_aud, validation.validate_nbf) = (false, false, true);
        Self {
            key: DecodingKey::from_ed_der(&credentials.gateway_key.to_bytes()),
            validation,
            issuer: issuer(&credentials.gateway_id),
            audience: audience.into(),
            key_id: credentials.key_id.clone(),
        }
    }

    /// Judges the value of an `authorization` header.
    pub fn identify(&self, header: Option<&str>, last: &LastToken, now: i64) -> Result<Caller, &'static str> {
        let bearer = header
            .and_then(|it| it.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let (_, token) = bearer
            .ok_or("the call has no bearer token; register the middleware with an https:// endpoint")?;
        let last = &mut *last.0.lock();
        let verified = match last {
            Some(known) if known.token == token => known,
            _ => last.insert(self.verify(token)?),
        };
        if now >= verified.expires_at || verified.issued_at > now + CLOCK_TOLERANCE_SECS {
            return Err("the token has expired or is dated in the future; check both clocks");
        }
        Ok(verified.caller.clone())
    }

    fn verify(&self, token: &str) -> Result<Verified, &'static str> {
        let decoded = (token.len() <= MAX_TOKEN_BYTES)
            .then(|| jsonwebtoken::decode::<Claims>(token, &self.key, &self.validation));
        let decoded = decoded
            .and_then(Result::ok)
            .ok_or("the token is not an extension token that --openshell-jwt-public-key signed")?;
        let (header, claims) = (decoded.header, decoded.claims);
        let checks = [
            (header.typ.as_deref() == Some(TOKEN_TYPE), "the token is not an extension token"),
            (
                self.key_id.is_none() || header.kid == self.key_id,
                "the token's kid is not --openshell-jwt-key-id",
            ),
            (claims.iss == self.issuer, "the token's issuer does not match --openshell-gateway-id"),
            (claims.aud == self.audience, "the token's audience is not --audience"),
            (
                (1..=MAX_LIFETIME_SECS).contains(&claims.exp.saturating_sub(claims.iat)),
                "the token lasts over an hour",
            ),
        ];
        checks.into_iter().try_for_each(|(holds, problem)| holds.ok_or(problem))?;
        let caller = match (claims.caller_kind.as_str(), claims.sandbox_id) {
            ("gateway", None) => Caller::Gateway,
            ("supervisor", Some(sandbox)) => Caller::Supervisor(sandbox),
            _ => return Err("the token is neither a gateway's nor one sandbox's supervisor's"),
        };
        Ok(Verified { token: token.into(), caller, issued_at: claims.iat, expires_at: claims.exp })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::unix_now;
    use crate::middleware::{Gateway, default_audience};

    #[test]
    fn a_remembered_token_still_expires_and_vouches_for_no_other() {
        let (gateway, stranger) = (Gateway::new(&["localhost"]).unwrap(), Gateway::new(&["a"]).unwrap());
        let (callers, last) =
            (Callers::new(gateway.credentials(), &default_audience()), LastToken::default());
        let [a, b] = ["a", "b"].map(|id| id.parse::<SandboxId>().unwrap());
        let bearers = [gateway.bearer(Some(&a)), gateway.bearer(Some(&b)), stranger.bearer(Some(&b))];
        let [first, second, forged] = bearers.map(|it| it.unwrap().to_str().unwrap().to_owned());
        let at = |bearer: &str, offset| callers.identify(Some(bearer), &last, unix_now() + offset);
        assert_eq!(at(&first, 0), Ok(Caller::Supervisor(a)));
        assert!(at(&first, MAX_LIFETIME_SECS).is_err());
        assert!(at(&first, -600).is_err());
        assert_eq!(at(&second, 0), Ok(Caller::Supervisor(b)));
        assert!(at(&forged, 0).is_err());
        assert!(callers.identify(None, &last, unix_now()).is_err());
    }
}
