# A sandbox whose only way out is the signing proxy, to the MCP server of trust-policy.json.
#   tenuo-agent policy check --policy trust-policy.json --openshell-policy signing-proxy.yaml
version: 1
filesystem_policy:
  include_workdir: true
  read_only: [/usr, /lib, /etc, /proc, /dev/urandom]
  read_write: [/tmp, /dev/null]
network_policies:
  mcp:
    binaries:
      - path: /usr/local/bin/tenuo-agent
    endpoints:
      - host: mcp.example.com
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
network_middlewares:
  tenuo-task-authority:
    middleware: tenuo/authorization
    order: 1000
    on_error: fail_closed
    endpoints:
      include: [mcp.example.com]
