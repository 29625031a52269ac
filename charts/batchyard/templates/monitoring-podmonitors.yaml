{{- if (.Values.monitoring).podMonitor }}
{{- $selectors := dict "batchyard" (dict "app.kubernetes.io/name" "batchyard") }}
{{- $_ := set $selectors "batchyard-pools" (dict "app.kubernetes.io/managed-by" "batchyard-operator") }}
{{- range $name, $labels := $selectors }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "batchyard.monitoringLabels" $ | nindent 4 }}
spec:
  selector: {matchLabels: {{ toJson $labels }}}
  podMetricsEndpoints:
    - port: monitor
{{- end }}
{{- end }}
