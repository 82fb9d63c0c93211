//! `tenuo-agent run`, with sandboxes that were fenced by hand. `engines` and `kubernetes` test discovery.

mod churn;
mod faults;
mod gate;
mod holding;
mod relay;

/// An OpenShell policy under which every request to the tests' MCP server meets the middleware.
pub const CLOSED_POLICY: &str = "\
version: 1
network_middlewares:
  warrants:
    middleware: tenuo/authorization
    endpoints: {include: [10.77.0.10]}
network_policies:
  mcp:
    endpoints:
      - {host: 10.77.0.10, port: 8931, protocol: mcp, enforcement: enforce, mcp: {allow_all_known_mcp_methods: true}}
    binaries: [{path: /usr/bin/curl}]
";

/// The same, with the middleware selecting another host.
pub fn open_policy() -> String {
    CLOSED_POLICY.replace("include: [10.77.0.10]", "include: [10.77.0.11]")
}
