{{- if (.Values.ingress).enabled }}
{{- $ingress := .Values.ingress }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: batchyard
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "batchyard.labels" (list $ "gateway") | nindent 4 }}
  {{- with $ingress.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - secretName: {{ quote . }}
      hosts: [{{ required "ingress.tlsSecret needs ingress.host" $ingress.host | quote }}]
  {{- end }}
  rules:
    - http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: batchyard, port: {name: http}}
      {{- with $ingress.host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
