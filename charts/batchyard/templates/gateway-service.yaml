{{- if and .Values.service.nodePort (eq .Values.service.type "ClusterIP") }}
{{- fail "service.nodePort needs service.type NodePort or LoadBalancer" }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: batchyard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "batchyard.labels" (list $ "gateway") | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "batchyard.selector" "gateway" | nindent 4 }}
  ports:
    - name: http
      port: 80
      targetPort: http
      {{- with .Values.service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
    {{- if (.Values.gateway.grpc).enabled }}
    - name: grpc
      port: 8001
      targetPort: grpc
      appProtocol: kubernetes.io/h2c
    {{- end }}
