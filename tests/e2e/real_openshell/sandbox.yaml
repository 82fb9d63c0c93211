version: 1
filesystem_policy:
  include_workdir: true
  read_only: [/usr, /bin, /lib, /lib64, /etc, /proc, /dev/urandom]
  read_write: [/tmp, /dev/null]
process: {run_as_user: sandbox, run_as_group: sandbox}
network_policies:
  mcp:
    name: mcp
    endpoints:
      - host: host.openshell.internal
        port: 8931
        path: /mcp
        protocol: mcp
        enforcement: enforce
        rules:
          - allow: {method: server/discover}
          - allow: {method: initialize}
          - allow: {method: notifications/initialized}
          - allow: {method: tools/list}
          - allow: {method: tools/call}
    binaries:
      - {path: /usr/local/bin/tenuo-agent}
