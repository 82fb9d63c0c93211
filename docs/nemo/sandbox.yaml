# Only the signing proxy may reach the MCP server, and only through the middleware.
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
      - host: 192.0.2.10
        port: 8931
        path: /mcp
        protocol: mcp
        enforcement: enforce
        mcp: {allow_all_known_mcp_methods: true}
network_middlewares:
  tenuo-task-authority:
    middleware: tenuo/authorization
    on_error: fail_closed
    endpoints:
      include: [192.0.2.10]
