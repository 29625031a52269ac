{{- if include "batchyard.isOn" (.Values.sharedMemory).enabled }}
{{- /* Helm would adopt a PVC that is being deleted, and no new pod could then mount it. */}}
{{- if dig "metadata" "deletionTimestamp" "" (lookup "v1" "PersistentVolumeClaim" .Release.Namespace "batchyard-shm") }}
{{- fail (printf "pods of an earlier release still hold the shared-memory claim. Remove them, and the new operator will make them again: kubectl delete deployments -n %s -l batchyard.dev/pool --cascade=foreground" .Release.Namespace) }}
{{- end }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: batchyard-shm
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "batchyard.labels" (list $ "shared-memory") | nindent 4 }}
spec:
  volumeName: batchyard-shm-{{ .Release.Namespace }}
  storageClassName: ""
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Gi
{{- end }}
