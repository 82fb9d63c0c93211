apiVersion: v1
kind: ServiceAccount
metadata: {{- include "tenuo.metadata" (list . "agent") | nindent 2 }}
{{- $everywhere := contains "*" (join "," .Values.sandboxNamespaces) }}
{{- $kind := ternary "ClusterRole" "Role" $everywhere }}
{{- $name := printf "%s-%s-discovery" .Release.Namespace .Release.Name }}
{{- range ternary (list "") .Values.sandboxNamespaces $everywhere }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {name: {{ $name }}{{ with . }}, namespace: {{ quote . }}{{ end }}}
rules:
  - apiGroups: [""]
    resources: [pods, services]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {name: {{ $name }}{{ with . }}, namespace: {{ quote . }}{{ end }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $.Release.Name }}-agent, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
