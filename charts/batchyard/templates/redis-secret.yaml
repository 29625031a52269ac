{{- if not (or .Values.redis.existingSecret (.Values.redis.external).url) }}
{{- $current := lookup "v1" "Secret" .Release.Namespace "batchyard-redis" }}
apiVersion: v1
kind: Secret
metadata:
  name: batchyard-redis
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "batchyard.labels" (list $ "redis") | nindent 4 }}
data:
  # Running pods hold the password, so an upgrade keeps it.
  password: {{ dig "data" "password" (randAlphaNum 32 | b64enc) $current | quote }}
{{- end }}
