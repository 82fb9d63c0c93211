{{- $me := list . "middleware" }}
{{- $tls := .Values.middleware.tlsSecret | default (printf "%s-middleware" .Release.Name) }}
{{- $gatewayKey := required "give the gateway's key: --set-file gateway.publicKey=jwt/public.pem" .Values.gateway.publicKey }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "tenuo.metadata" (list . "policy") | nindent 2 }}
# Binary, because the signature covers the file's exact bytes.
binaryData:
  policy.json: {{ required "give the trust policy: --set-file policy.document=policy.json" .Values.policy.document | b64enc }}
  policy.json.sig: {{ required "sign the policy with `tenuo-agent policy sign`, then --set-file policy.signature=policy.json.sig" .Values.policy.signature | b64enc }}
{{- if not .Values.middleware.tlsSecret }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata: {{- include "tenuo.metadata" $me | nindent 2 }}
data:
  {{- with lookup "v1" "Secret" .Release.Namespace $tls }}
  {{- toYaml .data | nindent 2 }}
  {{- else }}
  {{- include "tenuo.certificate" $me | nindent 2 }}
  {{- end }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "tenuo.metadata" $me | nindent 2 }}
spec:
  selector: {{- include "tenuo.labels" $me | nindent 4 }}
  ports:
    - {name: grpc, port: 50051}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "tenuo.metadata" $me | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "tenuo.labels" $me | nindent 6 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "tenuo.metadata" $me | nindent 2 }}
spec:
  replicas: {{ .Values.middleware.replicas }}
  serviceName: {{ .Release.Name }}-middleware
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "tenuo.labels" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tenuo.labels" $me | nindent 8 }}
      # The keys live here, so that a change to one restarts the replicas, and editing the policy cannot change them.
      annotations:
        gateway.pem: {{ quote $gatewayKey }}
        policy.pub: {{ required "give the key that signed the policy: --set-file policy.signingKey=policy.pub" .Values.policy.signingKey | quote }}
    spec:
      {{- include "tenuo.plainPod" . | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "tenuo.labels" $me | nindent 14 }}
      {{- if not .Values.valkey.existingSecret }}
      # `serve` exits without its store, and `helm --wait` takes that for a failed install.
      initContainers:
        - name: await-valkey
          image: {{ quote .Values.valkey.image }}
          command: [valkey-cli, --tls, --cacert, /valkey/ca.crt, -t, "60", -h, {{ include "tenuo.host" (list . "valkey") }}, ping]
          {{- include "tenuo.plainContainer" . | nindent 10 }}
          resources: {{ toJson .Values.middleware.resources }}
          volumeMounts:
            - {name: valkey, mountPath: /valkey, readOnly: true}
      {{- end }}
      containers:
        - name: middleware
          image: {{ include "tenuo.image" . }}
          command: [tenuo-agent]
          args:
            - serve
            - --listen=0.0.0.0:50051
            - --admin-listen=0.0.0.0:9090
            - --policy=/policy/policy.json
            - --policy-signing-key=/keys/policy.pub
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --openshell-jwt-public-key=/keys/gateway.pem
            - {{ printf "--openshell-gateway-id=%s" .Values.gateway.id | quote }}
            - --replay-redis-ca=/valkey/ca.crt
            {{- if eq .Values.agent.mode "enforce" }}
            - --node-key-dir=/node-keys
            {{- end }}
            {{- range .Values.middleware.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: TENUO_STATE_DIR, value: /state}
            - name: TENUO_REPLAY_REDIS_URL
              valueFrom:
                secretKeyRef: {name: {{ include "tenuo.valkeySecret" . }}, key: middleware-url}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: admin, containerPort: 9090}
          {{- include "tenuo.plainContainer" . | nindent 10 }}
          resources: {{ toJson .Values.middleware.resources }}
          startupProbe: {httpGet: {path: /live, port: admin}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {httpGet: {path: /live, port: admin}}
          readinessProbe: {httpGet: {path: /ready, port: admin}, periodSeconds: 2}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: policy, mountPath: /policy, readOnly: true}
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: valkey, mountPath: /valkey, readOnly: true}
            - {name: node-keys, mountPath: /node-keys, readOnly: true}
      volumes:
        - name: policy
          configMap: {name: {{ .Release.Name }}-policy}
        - name: keys
          downwardAPI:
            items:
              - {path: gateway.pem, fieldRef: {fieldPath: "metadata.annotations['gateway.pem']"}}
              - {path: policy.pub, fieldRef: {fieldPath: "metadata.annotations['policy.pub']"}}
        - name: tls
          secret: {secretName: {{ $tls }}, defaultMode: 0440}
        - name: valkey
          secret: {secretName: {{ include "tenuo.valkeySecret" . }}, items: [{key: ca.crt, path: ca.crt}]}
        - name: node-keys
          configMap: {name: {{ .Release.Name }}-{{ include "tenuo.nodeKeys" . }}}
  {{- include "tenuo.claims" .Values.middleware.storage | nindent 2 }}
