//! What the middleware tells OpenShell about itself, and which settings it takes from a sandbox's policy.

use prost_types::Struct;
use prost_types::value::Kind;

use super::proto::{MiddlewareBinding, MiddlewareManifest, PeerMetadata, ProtocolVersion};
use super::proto::{SupervisorMiddlewareOperation as Operation, SupervisorMiddlewarePhase as Phase};
use crate::authority::MAX_BODY_BYTES;

const CONTRACT: &str = "openshell.supervisor-middleware.contract";
const VERSION: ProtocolVersion = ProtocolVersion { major: 1, minor: 0 };

pub fn manifest(audience: &str, with_results: bool) -> MiddlewareManifest {
    let binding = |operation: Operation, phase: Phase| MiddlewareBinding {
        operation: operation.into(),
        phase: phase.into(),
        max_payload_bytes: MAX_BODY_BYTES as u64,
    };
    let mut bindings = vec![binding(Operation::HttpRequest, Phase::PreCredentials)];
    bindings.extend(with_results.then(|| binding(Operation::HttpResponse, Phase::PreReturn)));
    // Bound only to be denied: OpenShell hides `Upgrade`, and a client can have it hide other headers.
    bindings.push(binding(Operation::WebsocketMessage, Phase::PreCredentials));
    MiddlewareManifest {
        name: super::NAME.into(),
        service_version: env!("CARGO_PKG_VERSION").into(),
        bindings,
        expected_audience: audience.into(),
        extension: Some(peer_metadata()),
    }
}

/// What this program says of itself, as a middleware and as the caller of one.
pub fn peer_metadata() -> PeerMetadata {
    PeerMetadata {
        protocol_version: Some(VERSION),
        implementation_name: env!("CARGO_PKG_NAME").into(),
        implementation_version: env!("CARGO_PKG_VERSION").into(),
        supported_capabilities: vec![CONTRACT.into()],
        required_capabilities: vec![CONTRACT.into()],
    }
}

/// Checks that a 0.1.x caller and this middleware can work together.
pub fn negotiate(caller: &PeerMetadata) -> Result<(), String> {
    if caller.protocol_version.is_none_or(|version| version.major != VERSION.major) {
        return Err("this middleware speaks version 1 of OpenShell's extension protocol".into());
    }
    if let Some(capability) = caller.required_capabilities.iter().find(|it| *it != CONTRACT) {
        return Err(format!("this middleware lacks the required capability {capability:.128}"));
    }
    if !caller.supported_capabilities.iter().any(|it| it == CONTRACT) {
        return Err(format!("this middleware requires the capability {CONTRACT}"));
    }
    Ok(())
}

/// Whether an attachment's `config` asks for the proof to be stripped, which is all that it may ask.
pub fn strips(config: Option<&Struct>) -> Result<bool, &'static str> {
    let mut fields = config.iter().flat_map(|config| &config.fields).peekable();
    let present = fields.peek().is_some();
    if fields.all(|(key, it)| {
        key == "tenuo_meta" && matches!(&it.kind, Some(Kind::StringValue(mode)) if mode == "strip")
    }) {
        return Ok(present);
    }
    Err("config must be empty or tenuo_meta: strip; to keep the proof, set forward_proof in the trust policy")
}
