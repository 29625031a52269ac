# Only the operator is given these. The pool sets each field of a pool's spec, and no pod is started for it.
apiVersion: batchyard.dev/v1alpha1
kind: ModelPool
metadata: {name: every-field}
spec:
  image: registry.example/custom:2
  env:
    - {name: PLAIN, value: text}
    - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: hub, key: token}}}
  envFrom: [{secretRef: {name: bucket}}]
  serviceAccountName: reader
  podLabels: {team: search}
  podAnnotations: {note: kept}
  priorityClassName: urgent
  cache: {maxModels: 7, maxMemory: 8Gi}
  sharedMemory: {size: 256Mi}
  downloads: {claimName: downloads, maxSize: 20Gi}
  idleSeconds: 900
  autoscaling: builtin
  preprocess:
    {minReplicas: 2, maxReplicas: 5, targetRequests: 10, resources: {requests: {cpu: 200m}, limits: {cpu: 1}}}
  infer:
    minReplicas: 2
    maxReplicas: 3
    targetRequests: 20
    gpus: 1
    resources: {requests: {memory: 4Gi}, limits: {memory: 12Gi}}
    nodeSelector: {card: l4}
    tolerations: [{key: gpu, operator: Exists}]
    runtimeClassName: nvidia
  postprocess: {minReplicas: 3, maxReplicas: 6, targetRequests: 30, resources: {requests: {cpu: 70m}}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: weights}
spec: {accessModes: [ReadWriteMany]}
status: {phase: Bound}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: downloads}
spec: {accessModes: [ReadWriteMany]}
status: {phase: Bound}
