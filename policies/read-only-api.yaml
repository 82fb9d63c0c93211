# curl may read GitHub's API and nothing else. The token stays outside the sandbox.
#
#   sudo --preserve-env=GITHUB_TOKEN tenuo-agent exec --policy policies/read-only-api.yaml \
#     --credential github:GITHUB_TOKEN -- \
#     sh -c 'curl -H "Authorization: Bearer $GITHUB_TOKEN" https://api.github.com/user'
version: 1

filesystem_policy:
  include_workdir: false
  read_only: [/usr, /lib, /proc, /dev/urandom, /etc]
  read_write: [/tmp, /dev/null]

network_policies:
  github_api:
    endpoints:
      - host: api.github.com
        port: 443
        protocol: rest
        enforcement: enforce
        access: read-only
        deny_rules:
          - {method: "*", path: /user/keys}
          - {method: "*", path: /user/keys/**}
          - {method: "*", path: /repos/*/*/actions/secrets}
          - {method: "*", path: /repos/*/*/actions/secrets/**}
        credential_binding: {provider: github}
    binaries:
      - path: /usr/bin/curl
