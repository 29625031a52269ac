apiVersion: v1
kind: ServiceAccount
metadata:
  name: batchyard-operator
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "batchyard.labels" (list $ "operator") | nindent 4 }}
