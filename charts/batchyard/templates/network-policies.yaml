{{- /* These policies limit only ingress, since the chart cannot know where pools download models from. */}}
{{- if include "batchyard.isOn" (.Values.networkPolicy).enabled }}
{{- $pools := dict "app.kubernetes.io/managed-by" "batchyard-operator" }}
{{- $operator := include "batchyard.selector" "operator" | fromYaml }}
{{- $gateway := include "batchyard.selector" "gateway" | fromYaml }}
{{- $closed := dict "operator" $operator "pools" $pools }}
{{- if not (.Values.redis.external).url }}
{{- $_ := set $closed "redis" (include "batchyard.selector" "redis" | fromYaml) }}
{{- end }}
{{- /* Linkerd and Istio's ambient mode deliver every connection to one of these ports, whatever its own was. */}}
{{- $tunnels := list (dict "port" 4143) (dict "port" 15008) }}
{{- /* Istio's ambient mode gives the kubelet's probes these addresses, which no pod has. */}}
{{- $probes := dict "from" (list (dict "ipBlock" (dict "cidr" "169.254.7.127/32")) (dict "ipBlock" (dict "cidr" "fd16:9254:7127:1337:ffff:ffff:ffff:ffff/128"))) }}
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
    - ports: {{ prepend $tunnels (dict "port" 6379) | toJson }}
      from:
        {{- range list $gateway $operator $pools }}
        - podSelector: {matchLabels: {{ toJson . }}}
        {{- end }}
    {{- else if $scrapes }}
    - {{ dict "from" $scrapes.from "ports" (concat $scrapes.ports $tunnels) | toJson }}
    {{- end }}
    {{- with ($.Values.networkPolicy).extraFrom }}
    - from: {{ toJson . }}
    {{- end }}
    - {{ toJson $probes }}
{{- end }}
{{- $served := list (dict "port" 8000) }}
{{- if (.Values.gateway.grpc).enabled }}
{{- $served = append $served (dict "port" 8001) }}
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
    - ports: {{ concat $served $tunnels | toJson }}
      from:
        - podSelector: {matchLabels: {{ include "batchyard.selector" "test" | fromYaml | toJson }}}
        {{- range . }}
        - {{ toJson . }}
        {{- end }}
    {{- /* Scrapers get no tunnel here, because it would also lead to port 8000. */}}
    {{- with $scrapes }}
    - {{ toJson . }}
    {{- end }}
    - {{ toJson $probes }}
{{- end }}
{{- else if (.Values.networkPolicy).gatewayFrom }}
{{- fail "networkPolicy.gatewayFrom needs networkPolicy.enabled" }}
{{- end }}
