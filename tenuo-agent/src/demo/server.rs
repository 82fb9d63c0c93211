//! The demo's MCP server, on the official SDK. It knows nothing of warrants, and prints each call that it runs.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::response::IntoResponse;
use http::{StatusCode, header};
use rmcp::handler::server::wrapper::Parameters;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ServerHandler, schemars, tool, tool_handler, tool_router};
use serde::Deserialize;

use crate::text::Printable;

/// Starts each line of the log that is a call.
pub(super) const RAN: &str = "ran ";

#[derive(Clone)]
struct Operations;

#[derive(Deserialize, schemars::JsonSchema)]
struct Logs {
    service: String,
    environment: String,
}

#[derive(Deserialize, schemars::JsonSchema)]
struct Restart {
    service: String,
    environment: String,
    replicas: u32,
}

#[tool_router]
impl Operations {
    #[tool(description = "Read a service's recent logs")]
    fn read_logs(&self, Parameters(Logs { service, environment }): Parameters<Logs>) -> String {
        println!("{RAN}read_logs service={} environment={}", Printable(&service), Printable(&environment));
        format!("{service} in {environment}: 3 timeouts in the last minute")
    }

    #[tool(description = "Restart a service")]
    fn restart_service(
        &self,
        Parameters(Restart { service, environment, replicas }): Parameters<Restart>,
    ) -> String {
        println!(
            "{RAN}restart_service service={} environment={} replicas={replicas}",
            Printable(&service),
            Printable(&environment)
        );
        format!("restarted {service} in {environment} with {replicas} replicas")
    }
}

#[tool_handler]
impl ServerHandler for Operations {}

/// Serves `/mcp` to callers that bring `token`.
pub async fn serve(address: SocketAddr, token: &str) -> std::io::Result<()> {
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_legacy_session_mode(false)
        .with_json_response(true);
    let mcp = StreamableHttpService::new(|| Ok(Operations), Arc::new(NeverSessionManager::default()), config);
    let expected = format!("Bearer {token}");
    let authenticate = move |request: Request, next: Next| {
        let known = request.headers().get(header::AUTHORIZATION).is_some_and(|value| *value == expected);
        async move { if known { next.run(request).await } else { StatusCode::UNAUTHORIZED.into_response() } }
    };
    let listener = tokio::net::TcpListener::bind(address).await?;
    println!("listening on {address}");
    axum::serve(listener, axum::Router::new().route_service("/mcp", mcp).layer(from_fn(authenticate))).await
}
