{{/* Each takes the chart's context and a component's name. */}}
{{- define "tenuo.labels" -}}
app.kubernetes.io/name: tenuo-agent
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "tenuo.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "tenuo.labels" . | nindent 2 }}
{{- end }}

{{- define "tenuo.host" -}}
{{ (first .).Release.Name }}-{{ last . }}.{{ (first .).Release.Namespace }}.svc
{{- end }}

{{/* A Secret's data with a certificate for the component's Service. The authority's key is thrown away. */}}
{{- define "tenuo.certificate" -}}
{{- $host := include "tenuo.host" . }}
{{- $ca := genCA (printf "tenuo-agent %s CA" (last .)) 3650 }}
{{- $leaf := genSignedCert (last .) nil (list $host (printf "%s.cluster.local" $host)) 3650 $ca -}}
ca.crt: {{ b64enc $ca.Cert }}
tls.crt: {{ b64enc $leaf.Cert }}
tls.key: {{ b64enc $leaf.Key }}
{{- end }}

{{- define "tenuo.image" -}}
{{ required "set image to the tenuo-agent image in your registry" .Values.image | quote }}
{{- end }}

{{- define "tenuo.valkeySecret" -}}
{{ .Values.valkey.existingSecret | default (printf "%s-valkey" .Release.Name) }}
{{- end }}

{{/* The fields of a pod that has no privilege and no use for the API server. */}}
{{- define "tenuo.plainPod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "tenuo.plainContainer" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes a `storage` value. */}}
{{- define "tenuo.claims" -}}
volumeClaimTemplates:
  - metadata: {name: state}
    spec:
      accessModes: [ReadWriteOnce]
      resources: {requests: {storage: {{ quote .size }}}}
      {{- with .className }}
      storageClassName: {{ quote . }}
      {{- end }}
{{- end }}

{{/* Listed keys have a ConfigMap of their own, so that no key that enrolled itself outlives a change to them. */}}
{{- define "tenuo.nodeKeys" -}}
{{ if .Values.nodeKeys }}listed-node-keys{{ else }}node-keys{{ end }}
{{- end }}
