//! `/live`, `/ready` and `/metrics`, for probes and Prometheus. They need no authentication.

use std::future::ready;
use std::io;

use axum::Router;
use axum::routing::get;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use tokio::net::TcpListener;

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn serve(
    listener: TcpListener,
    readiness: impl Fn() -> Result<(), String> + Clone + Send + Sync + 'static,
    metrics: impl Fn() -> String + Clone + Send + Sync + 'static,
) -> io::Result<()> {
    let readiness = move || {
        ready(match readiness() {
            Ok(()) => (StatusCode::OK, "ready\n".into()),
            Err(problem) => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {problem}\n")),
        })
    };
    let routes = Router::new()
        .route("/live", get(|| ready("live\n")))
        .route("/ready", get(readiness))
        .route("/metrics", get(move || ready(([(CONTENT_TYPE, OPENMETRICS)], metrics()))));
    axum::serve(listener, routes).await
}
