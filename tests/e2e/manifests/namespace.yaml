# The namespace, and the claim `models` over the folder that fill_claim.py made.
apiVersion: v1
kind: Namespace
metadata:
  name: $namespace
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: $namespace-models
spec:
  hostPath: {path: "$claim_path", type: Directory}
  accessModes: [ReadOnlyMany]
  capacity: {storage: 1Gi}
  storageClassName: ""
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  volumeName: $namespace-models
  accessModes: [ReadOnlyMany]
  storageClassName: ""
  resources:
    requests: {storage: 1Gi}
