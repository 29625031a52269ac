{{- if include "batchyard.isOn" (.Values.sharedMemory).enabled }}
{{- $name := printf "batchyard-shm-%s" .Release.Namespace }}
{{- if eq (dig "status" "phase" "" (lookup "v1" "PersistentVolume" "" $name)) "Released" }}
{{- fail (printf "the volume of an earlier release is left over, and cannot be bound again. Remove it with: kubectl delete persistentvolume %s" $name) }}
{{- end }}
# This volume is each node's own /dev/shm. The restricted Pod Security level forbids a hostPath in a pod, but
# allows a PVC. Pods mount only their pool's subPath, to which the kubelet gives /dev/shm's mode, 1777.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ $name }}
  labels:
    {{- include "batchyard.labels" (list $ "shared-memory") | nindent 4 }}
spec:
  hostPath:
    path: /dev/shm
    type: Directory
  accessModes: [ReadWriteMany]
  # A capacity is required, but is not enforced for a hostPath. The size of the node's tmpfs is the limit.
  capacity:
    storage: 1Gi
  persistentVolumeReclaimPolicy: Retain
  storageClassName: ""
  # The volume is reserved, so that no other PVC is given the node's memory.
  claimRef:
    namespace: {{ .Release.Namespace | quote }}
    name: batchyard-shm
{{- end }}
