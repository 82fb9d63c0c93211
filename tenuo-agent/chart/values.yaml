# See docs/kubernetes.md.

# The image that `cargo xtask dist` builds, in a registry that your nodes can reach. Required.
image: ""
imagePullSecrets: []

# Where OpenShell runs sandboxes. A name may end in "*", which lets the agent read pods in every namespace.
sandboxNamespaces: [openshell]

gateway:
  # The contents of the gateway's jwt/public.pem. Required.
  publicKey: ""
  id: openshell

policy:
  # The contents of the trust policy and of its .sig file, and the public key that signed it. Required.
  document: ""
  signature: ""
  signingKey: ""

# The contents of the OpenShell policy that all sandboxes run under. Without it, proofs' policy part is unknown.
sandboxPolicy: ""

# Node name to public key. While this is empty, each node enrols its own key.
nodeKeys: {}

agent:
  # "audit" only records what the fence would deny.
  mode: enforce
  # For /live, /ready and /metrics, on the node's loopback address.
  adminPort: 9464
  # The node's folders for its key, events and proofs, and for Node Feature Discovery's files.
  stateDir: /var/lib/tenuo-agent
  featuresDir: /etc/kubernetes/node-feature-discovery/features.d
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
  resources:
    requests: {cpu: 50m, memory: 128Mi}

middleware:
  replicas: 2
  # A Secret with tls.crt and tls.key. The chart makes one if this is empty.
  tlsSecret: ""
  # More flags for `tenuo-agent serve`.
  extraArgs: []
  # Each replica's volume, for its receipts and their key.
  storage: {size: 10Gi, className: ""}
  resources:
    requests: {cpu: 100m, memory: 128Mi}

valkey:
  # A Secret with middleware-url, agent-url and ca.crt. The chart runs one Valkey if this is empty.
  existingSecret: ""
  image: docker.io/valkey/valkey:9.1.0
  storage: {size: 1Gi, className: ""}
  resources:
    requests: {cpu: 50m, memory: 128Mi}
