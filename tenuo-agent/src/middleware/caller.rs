//! Who is calling, by the extension JWT that OpenShell's gateway signed.

use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use quick_cache::sync::Cache;
use serde::{Deserialize, Serialize};

use super::Credentials;
use crate::sandbox_id::SandboxId;

pub const TOKEN_TYPE: &str = "openshell-ext+jwt";
pub const MAX_LIFETIME_SECS: i64 = 3600;

const CLOCK_TOLERANCE_SECS: i64 = 30;
const MAX_TOKEN_BYTES: usize = 4096;
const CACHED_TOKENS: usize = 16_384;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Caller {
    Gateway,
    Supervisor(SandboxId),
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

/// Checks tokens. A caller repeats one for minutes, so its signature is verified once and its times always.
pub struct Callers {
    key: DecodingKey,
    validation: Validation,
    issuer: String,
    audience: String,
    key_id: Option<String>,
    verified: Cache<String, (Caller, i64, i64)>,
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
            verified: Cache::new(CACHED_TOKENS),
        }
    }

    /// Judges the value of an `authorization` header.
    pub fn identify(&self, header: Option<&str>, now: i64) -> Result<Caller, &'static str> {
        let bearer = header
            .and_then(|it| it.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let (_, token) = bearer
            .ok_or("the call has no bearer token; register the middleware with an https:// endpoint")?;
        let (caller, issued, expires) = match self.verified.get(token) {
            Some(known) => known,
            None => {
                self.verify(token).inspect(|verified| self.verified.insert(token.into(), verified.clone()))?
            }
        };
        if now >= expires || issued > now + CLOCK_TOLERANCE_SECS {
            return Err("the token has expired or is dated in the future; check both clocks");
        }
        Ok(caller)
    }

    fn verify(&self, token: &str) -> Result<(Caller, i64, i64), &'static str> {
        let decoded = (token.len() <= MAX_TOKEN_BYTES)
            .then(|| jsonwebtoken::decode::<Claims>(token, &self.key, &self.validation));
        let token = decoded
            .and_then(Result::ok)
            .ok_or("the token is not an extension token that --openshell-jwt-public-key signed")?;
        let (header, claims) = (token.header, token.claims);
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
        checks.into_iter().try_for_each(|(holds, problem)| holds.then_some(()).ok_or(problem))?;
        let caller = match (claims.caller_kind.as_str(), claims.sandbox_id) {
            ("gateway", None) => Caller::Gateway,
            ("supervisor", Some(sandbox)) => Caller::Supervisor(sandbox),
            _ => return Err("the token is neither a gateway's nor one sandbox's supervisor's"),
        };
        Ok((caller, claims.iat, claims.exp))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::unix_now;
    use crate::middleware::{DEFAULT_AUDIENCE, Gateway};

    #[test]
    fn a_remembered_token_still_expires() {
        let gateway = Gateway::new(&["localhost"]).unwrap();
        let callers = Callers::new(gateway.credentials(), DEFAULT_AUDIENCE);
        let sandbox: SandboxId = "a".parse().unwrap();
        let bearer = gateway.bearer(Some(&sandbox)).unwrap();
        let at = |offset| callers.identify(bearer.to_str().ok(), unix_now() + offset);
        assert_eq!(at(0), Ok(Caller::Supervisor(sandbox)));
        assert!(at(MAX_LIFETIME_SECS).is_err());
        assert!(at(-600).is_err());
    }
}
