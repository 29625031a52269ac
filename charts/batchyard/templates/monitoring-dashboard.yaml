{{- if (.Values.monitoring).dashboard }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: batchyard-dashboard
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "batchyard.monitoringLabels" $ | nindent 4 }}
    {{- if not (hasKey (.Values.monitoring.labels | default dict) "grafana_dashboard") }}
    grafana_dashboard: "1"
    {{- end }}
data:
  batchyard.json: |
    {{- .Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- end }}
