# A responder may read the host's logs, query metrics, and call two MCP tools. This policy says which tools
# exist; the warrant says which arguments this one task may use. Only the signing proxy reaches the server.
#
#   sudo tenuo-agent exec --policy policies/incident-response.yaml \
#     --warrant @policies/incident-response.warrant.json -- \
#     tenuo-agent call read_logs service=payments environment=staging
version: 1

filesystem_policy:
  include_workdir: false
  read_only: [/usr, /lib, /proc, /dev/urandom, /etc, /var/log]
  read_write: [/tmp, /dev/null]

network_middlewares:
  warrants:
    middleware: tenuo/authorization
    on_error: fail_closed
    endpoints:
      include: [ops.example.com]

network_policies:
  operations:
    endpoints:
      - host: ops.example.com
        port: 443
        path: /mcp
        protocol: mcp
        enforcement: enforce
        rules:
          - allow: {method: initialize}
          - allow: {method: notifications/initialized}
          - allow: {method: server/discover}
          - allow: {method: tools/list}
          - allow: {method: tools/call, tool: {any: [read_logs, restart_service]}}
    binaries:
      - path: /usr/local/bin/tenuo-agent

  metrics:
    endpoints:
      - host: metrics.example.com
        port: 443
        protocol: rest
        enforcement: enforce
        rules:
          - allow: {method: GET, path: /api/v1/query*}
    binaries:
      - path: /usr/bin/curl
