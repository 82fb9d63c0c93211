{{- define "tenuo.agentConfig" -}}
mode = {{ toJson .Values.agent.mode }}
admin_listen = "127.0.0.1:{{ .Values.agent.adminPort }}"

[discovery]
docker = []
podman = []
kubernetes.namespaces = {{ toJson .Values.sandboxNamespaces }}

[publish]
redis_ca = "/valkey/ca.crt"
policy = "/policy/policy.json"
policy_signing_key = "/config/policy.pub"
{{- if .Values.sandboxPolicy }}

[openshell]
policy_file = "/config/sandbox-policy.yaml"
{{- end }}
{{- end }}

{{- define "tenuo.agentContainer" -}}
image: {{ include "tenuo.image" . }}
command: [tenuo-agent]
env:
  - {name: TENUO_STATE_DIR, value: /var/lib/tenuo-agent}
  - name: NODE_NAME
    valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
  - name: TENUO_REPLAY_REDIS_URL
    valueFrom:
      secretKeyRef: {name: {{ include "tenuo.valkeySecret" . }}, key: agent-url}
# Only a privileged container shares the node's cgroup namespace.
securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
resources: {{ toJson .Values.agent.resources }}
volumeMounts:
  - {name: state, mountPath: /var/lib/tenuo-agent}
  # If the agent has to mount the bpffs, that mount and the fences in it must outlive the pod.
  - {name: bpf, mountPath: /sys/fs/bpf, mountPropagation: Bidirectional}
  - {name: cgroup, mountPath: /sys/fs/cgroup}
  - {name: tmp, mountPath: /tmp}
{{- end }}

{{- $me := list . "agent" }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "tenuo.metadata" $me | nindent 2 }}
data:
  config.toml: {{ include "tenuo.agentConfig" . | quote }}
  policy.pub: {{ quote .Values.policy.signingKey }}
  sandbox-policy.yaml: {{ toJson .Values.sandboxPolicy }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "tenuo.metadata" $me | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "tenuo.labels" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tenuo.labels" $me | nindent 8 }}
      annotations:
        checksum/config: {{ print (include "tenuo.agentConfig" .) .Values.policy.signingKey | sha256sum | quote }}
    spec:
      serviceAccountName: {{ .Release.Name }}-agent
      priorityClassName: system-node-critical
      hostNetwork: true
      hostPID: true
      dnsPolicy: ClusterFirstWithHostNet
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.agent.nodeSelector }}
      tolerations: {{ toJson .Values.agent.tolerations }}
      initContainers:
        - name: prepare
          args:
            - prepare-node
            - --features=/features/tenuo-agent
            {{- if not .Values.nodeKeys }}
            - --enrol={{ .Release.Name }}-node-keys
            {{- end }}
          {{- include "tenuo.agentContainer" . | nindent 10 }}
            - {name: features, mountPath: /features}
      containers:
        - name: agent
          args: [run, --config=/config/config.toml]
          {{- $admin := printf "host: 127.0.0.1, port: %v" .Values.agent.adminPort }}
          startupProbe: {httpGet: {path: /live, {{ $admin }}}, periodSeconds: 1, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /live, {{ $admin }}}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /ready, {{ $admin }}}, periodSeconds: 2}
          {{- include "tenuo.agentContainer" . | nindent 10 }}
            - {name: config, mountPath: /config, readOnly: true}
            - {name: policy, mountPath: /policy, readOnly: true}
            - {name: valkey, mountPath: /valkey, readOnly: true}
      volumes:
        - {name: state, hostPath: {path: {{ quote .Values.agent.stateDir }}, type: DirectoryOrCreate}}
        - {name: features, hostPath: {path: {{ quote .Values.agent.featuresDir }}, type: DirectoryOrCreate}}
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: tmp, emptyDir: {}}
        - {name: config, configMap: {name: {{ .Release.Name }}-agent}}
        - {name: policy, configMap: {name: {{ .Release.Name }}-policy}}
        - name: valkey
          secret: {secretName: {{ include "tenuo.valkeySecret" . }}, items: [{key: ca.crt, path: ca.crt}]}
