{{- if (.Values.monitoring).alerts }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: batchyard
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "batchyard.monitoringLabels" $ | nindent 4 }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | replace `namespace=~".*"` (printf "namespace=%q" .Release.Namespace) | nindent 2 }}
{{- end }}
