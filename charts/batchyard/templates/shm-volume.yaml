{{- if include "batchyard.isOn" (.Values.sharedMemory).enabled }}
{{- $name := printf "batchyard-shm-%s" .Release.Namespace }}
{{- if eq (dig "status" "phase" "" (lookup "v1" "PersistentVolume" "" $name)) "Released" }}
{{- fail (printf "the volume of an earlier release is left over, and cannot be bound again. Remove it with: kubectl delete persistentvolume %s" $name) }}
{{- end }}
# Each node's own /dev/shm. The restricted Pod Security level forbids a hostPath in a pod, but allows
# a claim. Pods mount only their pool's subPath, which the kubelet makes with the mode of /dev/shm, 1777.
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
  # Required, but not enforced for a hostPath: the size of the node's tmpfs is the limit.
  capacity:
    storage: 1Gi
  persistentVolumeReclaimPolicy: Retain
  storageClassName: ""
  # Reserved, so that no other claim is given the node's memory.
  claimRef:
    namespace: {{ .Release.Namespace | quote }}
    name: batchyard-shm
{{- end }}
