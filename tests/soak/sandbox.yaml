version: 1
filesystem_policy: {include_workdir: false, read_only: [PROBE]}
process: {run_as_user: "1500", run_as_group: "1500"}
network_middlewares:
  warrants:
    middleware: tenuo/authorization
    on_error: fail_closed
    endpoints: {include: [10.77.0.10]}
network_policies:
  mcp:
    endpoints:
      - host: 10.77.0.10
        port: 8931
        path: /mcp
        protocol: mcp
        enforcement: enforce
        mcp: {allow_all_known_mcp_methods: true}
        credential_binding: {provider: mcp}
    binaries: [{path: PROBE}]
