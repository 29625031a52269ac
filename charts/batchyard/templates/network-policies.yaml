{{- /* These policies limit only ingress, since the chart cannot know where pools download models from. */}}
{{- if include "batchyard.isOn" (.Values.networkPolicy).enabled }}
{{- $pools := dict "app.kubernetes.io/managed-by" "batchyard-operator" }}
{{- $operator := include "batchyard.selector" "operator" | fromYaml }}
{{- $gateway := include "batchyard.selector" "gateway" | fromYaml }}
{{- $closed := dict "operator" $operator "pools" $pools }}
{{- if not (.Values.redis.external).url }}
{{- $_ := set $closed "redis" (include "batchyard.selector" "redis" | fromYaml) }}
{{- end }}
{{- $scrapes := dict }}
{{- if or (.Values.monitoring).podMonitor (.Values.monitoring).from }}
{{- $_ := set $scrapes "ports" (list (dict "port" (include "batchyard.monitorPort" . | int))) }}
{{- $_ = set $scrapes "from" (.Values.monitoring.from | default (list (dict "namespaceSelector" dict))) }}
{{- end }}
{{- range $name, $labels := $closed }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: batchyard-{{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "batchyard.labels" (list $ $name) | nindent 4 }}
spec:
  podSelector: {matchLabels: {{ toJson $labels }}}
  policyTypes: [Ingress]
  ingress:
    {{- if eq $name "redis" }}
    - ports: [{port: 6379}]
      from:
        {{- range list $gateway $operator $pools }}
        - podSelector: {matchLabels: {{ toJson . }}}
        {{- end }}
    {{- else if $scrapes }}
    - {{ toJson $scrapes }}
    {{- end }}
    {{- with ($.Values.networkPolicy).extraFrom }}
    - from: {{ toJson . }}
    {{- end }}
{{- end }}
{{- with (.Values.networkPolicy).gatewayFrom }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: batchyard-gateway
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "batchyard.labels" (list $ "gateway") | nindent 4 }}
spec:
  podSelector: {matchLabels: {{ toJson $gateway }}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      from:
        - podSelector: {matchLabels: {{ include "batchyard.selector" "test" | fromYaml | toJson }}}
        {{- range . }}
        - {{ toJson . }}
        {{- end }}
    {{- with $scrapes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
{{- else if (.Values.networkPolicy).gatewayFrom }}
{{- fail "networkPolicy.gatewayFrom needs networkPolicy.enabled" }}
{{- end }}
