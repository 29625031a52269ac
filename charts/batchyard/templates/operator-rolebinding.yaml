apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: batchyard-operator
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "batchyard.labels" (list $ "operator") | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: batchyard-operator
subjects:
  - kind: ServiceAccount
    name: batchyard-operator
    namespace: {{ .Release.Namespace | quote }}
