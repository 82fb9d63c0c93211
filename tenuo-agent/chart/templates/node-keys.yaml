{{- $name := printf "%s-%s" .Release.Name (include "tenuo.nodeKeys" .) }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "tenuo.metadata" (list . (include "tenuo.nodeKeys" .)) | nindent 2 }}
{{- if .Values.nodeKeys }}
data: {{ toJson .Values.nodeKeys }}
{{- else }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "tenuo.metadata" (list . "enrolment") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ $name }}]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "tenuo.metadata" (list . "enrolment") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-enrolment}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-agent, namespace: {{ quote .Release.Namespace }}}
{{- $nodes := printf "%s-%s-enrolment" .Release.Namespace .Release.Name }}
---
# To drop the keys of nodes that have left the cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $nodes }}}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $nodes }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $nodes }}}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-agent, namespace: {{ quote .Release.Namespace }}}
{{- end }}
