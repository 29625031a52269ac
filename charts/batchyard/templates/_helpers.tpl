{{/* One release serves one namespace, so objects have fixed names and selectors need no release name. */}}

{{- define "batchyard.selector" -}}
app.kubernetes.io/name: batchyard
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "batchyard.labels" -}}
{{- $root := first . -}}
{{ include "batchyard.selector" (last .) }}
app.kubernetes.io/instance: {{ $root.Release.Name | quote }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{- define "batchyard.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "batchyard.redisSecret" -}}
{{ .Values.redis.existingSecret | default "batchyard-redis" }}
{{- end }}

{{- define "batchyard.redisPassword" -}}
valueFrom:
  secretKeyRef:
    name: {{ include "batchyard.redisSecret" . | quote }}
    key: password
{{- end }}

{{/* What the operator and the gateway both need. */}}
{{- define "batchyard.commonEnv" -}}
- name: HOME
  value: /cache
- name: BATCHYARD_LOG_LEVEL
  value: {{ .Values.logLevel }}
- name: BATCHYARD_REDIS_URL
  value: redis://batchyard-redis:6379/0
- name: BATCHYARD_REDIS_PASSWORD
  {{- include "batchyard.redisPassword" . | nindent 2 }}
{{- end }}

{{/* poolDefaults as JSON, with the chart's image and env folded in. */}}
{{- define "batchyard.poolDefaults" -}}
{{- $pool := deepCopy (.Values.poolDefaults | default dict) -}}
{{- $_ := set $pool "image" ($pool.image | default (include "batchyard.image" .)) -}}
{{- $_ = set $pool "env" (concat (.Values.env | default list) ($pool.env | default list) | default list) -}}
{{- toJson $pool -}}
{{- end }}

{{- define "batchyard.podSettings" -}}
# With service links, the Service named batchyard would set BATCHYARD_PORT to a URL.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  seccompProfile:
    type: RuntimeDefault
{{- end }}

{{- define "batchyard.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{- define "batchyard.scratchMounts" -}}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: cache, mountPath: /cache}
{{- end }}

{{- define "batchyard.scratchVolumes" -}}
volumes:
  - {name: tmp, emptyDir: {}}
  - {name: cache, emptyDir: {}}
{{- end }}
