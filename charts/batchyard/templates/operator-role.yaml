apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: batchyard-operator
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "batchyard.labels" (list $ "operator") | nindent 4 }}
rules:
  - apiGroups: [batchyard.dev]
    resources: [inferencemodels]
    verbs: [get, list, watch]
  - apiGroups: [batchyard.dev]
    resources: [inferencemodels/status]
    verbs: [patch]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
