//! `/live`, `/ready` and `/metrics`, for probes and Prometheus. They need no authentication.

use std::future::{pending, ready};
use std::io;
use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use tokio::net::TcpListener;

use super::Metrics;
use crate::authority::Authority;

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn serve(
    listener: Option<TcpListener>,
    authority: Arc<Authority>,
    metrics: Arc<Metrics>,
) -> io::Result<()> {
    let Some(listener) = listener else { return pending().await };
    let readiness = move || {
        ready(match authority.readiness() {
            Ok(()) => (StatusCode::OK, "ready\n".into()),
            Err(problem) => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {problem}\n")),
        })
    };
    let routes = Router::new()
        .route("/live", get(|| ready("live\n")))
        .route("/ready", get(readiness))
        .route("/metrics", get(move || ready(([(CONTENT_TYPE, OPENMETRICS)], metrics.text()))));
    axum::serve(listener, routes).await
}
