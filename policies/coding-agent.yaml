# An agent may edit the working folder, call its model, fetch code and install packages. It cannot push or publish.
# A rule for a binary also covers what that binary starts. Put your agent's own path under `model`.
#
#   sudo --preserve-env=ANTHROPIC_API_KEY tenuo-agent exec --policy ~/policies/coding-agent.yaml \
#     --credential model:ANTHROPIC_API_KEY -- claude
version: 1

filesystem_policy:
  include_workdir: true
  read_only: [/usr, /lib, /opt, /proc, /dev/urandom, /etc]
  read_write: [/tmp, /dev/null]

network_policies:
  model:
    endpoints:
      - host: api.anthropic.com
        port: 443
        protocol: rest
        enforcement: enforce
        rules:
          - allow: {method: POST, path: /v1/messages}
          - allow: {method: POST, path: /v1/messages/count_tokens}
        credential_binding: {provider: model}
    binaries:
      - path: /usr/local/bin/claude
      - path: /usr/bin/node

  git_fetch:
    endpoints:
      - host: github.com
        port: 443
        protocol: rest
        enforcement: enforce
        rules:
          - allow: {method: GET, path: /**/info/refs, query: {service: git-upload-pack}}
          - allow: {method: POST, path: /**/git-upload-pack}
    binaries:
      - path: /usr/bin/git

  packages:
    endpoints:
      - {host: pypi.org, port: 443, protocol: rest, enforcement: enforce, access: read-only}
      - {host: files.pythonhosted.org, port: 443, protocol: rest, enforcement: enforce, access: read-only}
      - host: registry.npmjs.org
        port: 443
        protocol: rest
        enforcement: enforce
        access: read-only
        allow_encoded_slash: true
    binaries:
      - path: /usr/bin/python3
      - path: /usr/bin/node
