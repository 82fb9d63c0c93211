{{- if not .Values.valkey.existingSecret }}
{{- $me := list . "valkey" }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "tenuo.metadata" $me | nindent 2 }}
data:
  {{- with lookup "v1" "Secret" .Release.Namespace (include "tenuo.valkeySecret" .) }}
  {{- toYaml .data | nindent 2 }}
  {{- else }}
  {{- $host := include "tenuo.host" $me }}
  {{- $middleware := randAlphaNum 40 }}
  {{- $agent := randAlphaNum 40 }}
  {{- include "tenuo.certificate" $me | nindent 2 }}
  middleware-url: {{ printf "rediss://middleware:%s@%s:6379" $middleware $host | b64enc }}
  agent-url: {{ printf "rediss://agent:%s@%s:6379" $agent $host | b64enc }}
  {{- /* Agents may touch proofs, and never the replay state. */}}
  users.acl: {{ list
    "user default off"
    (printf "user middleware on #%s ~* +@all -@admin -@dangerous +info" (sha256sum $middleware))
    (printf "user agent on #%s ~*:{node-*}:* +@connection +set +setex +psetex +exists +del" (sha256sum $agent))
    | join "\n" | b64enc }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "tenuo.metadata" $me | nindent 2 }}
spec:
  selector: {{- include "tenuo.labels" $me | nindent 4 }}
  ports:
    - {name: valkey, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "tenuo.metadata" $me | nindent 2 }}
spec:
  serviceName: {{ .Release.Name }}-valkey
  selector:
    matchLabels: {{- include "tenuo.labels" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tenuo.labels" $me | nindent 8 }}
    spec:
      {{- include "tenuo.plainPod" . | nindent 6 }}
      containers:
        - name: valkey
          image: {{ quote .Values.valkey.image }}
          command: [valkey-server]
          args: [
            --port, "0", --tls-port, "6379", --tls-auth-clients, "no",
            --tls-cert-file, /secret/tls.crt, --tls-key-file, /secret/tls.key, --aclfile, /secret/users.acl,
            --dir, /state, --save, "", --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction,
          ]
          {{- include "tenuo.plainContainer" . | nindent 10 }}
          resources: {{ toJson .Values.valkey.resources }}
          # Only at the start, because Valkey logs each probe as a failed handshake.
          startupProbe: {tcpSocket: {port: 6379}, periodSeconds: 1, failureThreshold: 300}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: secret, mountPath: /secret, readOnly: true}
      volumes:
        - name: secret
          secret: {secretName: {{ .Release.Name }}-valkey, defaultMode: 0440}
  {{- include "tenuo.claims" .Values.valkey.storage | nindent 2 }}
{{- end }}
