{{- $keys := .Values.gateway.apiKeysSecret }}
{{- $drain := int (.Values.gateway.drainSeconds | default 130) }}
{{- $grpc := .Values.gateway.grpc | default dict }}
{{- $taken := list "HOME" "BATCHYARD_LOG_LEVEL" "BATCHYARD_LOG_FORMAT" "BATCHYARD_MONITOR_PORT" "BATCHYARD_REDIS_URL" "BATCHYARD_REDIS_PASSWORD" "BATCHYARD_HOST" "BATCHYARD_DUAL_STACK" "BATCHYARD_KEEP_ALIVE_SECONDS" "BATCHYARD_PORT" "BATCHYARD_LAME_DUCK_SECONDS" "BATCHYARD_DRAIN_SECONDS" "BATCHYARD_GRPC_PORT" "BATCHYARD_GRPC_CONNECTION_SECONDS" }}
{{- if $keys }}
{{- $taken = append $taken "BATCHYARD_API_KEYS_FILE" }}
{{- end }}
{{- $tracing := include "batchyard.tracingEnv" . | fromJsonArray }}
{{- range $tracing }}
{{- $taken = append $taken .name }}
{{- end }}
{{- range .Values.gateway.env }}
{{- if has .name $taken }}
{{- fail (printf "gateway.env: %s is set by the chart" .name) }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: batchyard-gateway
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "batchyard.labels" (list $ "gateway") | nindent 4 }}
spec:
  {{- if not (.Values.gateway.autoscaling).enabled }}
  replicas: {{ .Values.gateway.replicas }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "batchyard.selector" "gateway" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "batchyard.selector" "gateway" | nindent 8 }}
      annotations:
        {{- include "batchyard.podAnnotations" .Values.gateway.podAnnotations | nindent 8 }}
    spec:
      {{- include "batchyard.podSettings" . | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add $drain 10 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "batchyard.selector" "gateway" | nindent 14 }}
      containers:
        - name: gateway
          image: {{ include "batchyard.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [batchyard, gateway]
          env:
            {{- include "batchyard.commonEnv" . | nindent 12 }}
            - name: BATCHYARD_PORT
              value: "8000"
            # SIGTERM can come before the pod has left the Service.
            - name: BATCHYARD_LAME_DUCK_SECONDS
              value: "5"
            - name: BATCHYARD_DRAIN_SECONDS
              value: {{ quote $drain }}
            - name: BATCHYARD_KEEP_ALIVE_SECONDS
              value: {{ .Values.gateway.keepAliveSeconds | default 75 | int | quote }}
            {{- if $grpc.enabled }}
            - name: BATCHYARD_GRPC_PORT
              value: "8001"
            - name: BATCHYARD_GRPC_CONNECTION_SECONDS
              value: {{ $grpc.connectionSeconds | default 300 | int | quote }}
            {{- end }}
            {{- if $keys }}
            - name: BATCHYARD_API_KEYS_FILE
              value: /keys
            {{- end }}
            {{- with concat $tracing (.Values.gateway.env | default list) }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: monitor, containerPort: {{ include "batchyard.monitorPort" . }}}
            {{- if $grpc.enabled }}
            - {name: grpc, containerPort: 8001}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          # Every gateway fails this probe while Redis is lost. For the two minutes that a request waits by
          # default, they must stay in the Service, since an empty Service would refuse new requests.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 41
          resources:
            {{- include "batchyard.gatewayResources" . | nindent 12 }}
          {{- include "batchyard.containerSecurity" . | nindent 10 }}
          {{- include "batchyard.mounts" . | nindent 10 }}
            {{- if $keys }}
            # The whole folder is mounted, because the kubelet never updates a subPath.
            - {name: keys, mountPath: /keys, readOnly: true}
            {{- end }}
      {{- include "batchyard.volumes" . | nindent 6 }}
        {{- if $keys }}
        - name: keys
          secret:
            secretName: {{ $keys | quote }}
            # Without the Secret the folder is empty, which closes every model until it is made.
            optional: true
            # The mode is 0444, because root owns the files and the gateway is not root.
            defaultMode: 292
        {{- end }}
