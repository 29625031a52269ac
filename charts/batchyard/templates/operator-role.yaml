apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: batchyard-operator
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "batchyard.labels" (list $ "operator") | nindent 4 }}
rules:
  - apiGroups: [batchyard.dev]
    resources: [inferencemodels, modelpools]
    verbs: [get, list, watch]
  - apiGroups: [batchyard.dev]
    resources: [inferencemodels/status, modelpools/status]
    verbs: [patch]
  # Sources: a ConfigMap's files are published to the pools, and a claim is mounted only if it exists.
  - apiGroups: [""]
    resources: [configmaps, persistentvolumeclaims]
    verbs: [get, list, watch]
  # Models' keys. Without list or watch, the operator sees only the Secrets that it asks for by name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  # It says why a pod cannot start, marks infer pods that lack a worker, and moves workers to them.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [pods/eviction, events]
    verbs: [create]
