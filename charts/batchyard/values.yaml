# The image of the operator, the gateway and, unless they name another, the pools. `make image` builds it.
image:
  repository: batchyard
  # Left empty, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# Environment of the operator and of every pool, as in a pod spec: HF_TOKEN, HF_ENDPOINT, proxies.
env: []
#  - name: HF_TOKEN
#    valueFrom: {secretKeyRef: {name: hugging-face, key: token}}

# Of the operator and the gateway: debug, info, warning or error.
logLevel: info

# Defaults for each ModelPool's spec, and each InferenceModel's spec.dedicatedPool.
# All their fields are allowed: see `kubectl explain modelpool.spec`.
poolDefaults:
  preprocess:
    resources:
      requests: {cpu: 100m, memory: 256Mi}
  infer:
    resources:
      requests: {cpu: 250m, memory: 1Gi}
  postprocess:
    resources:
      requests: {cpu: 50m, memory: 256Mi}

service:
  # ClusterIP, NodePort or LoadBalancer. Unless you give it keys, whoever reaches the gateway is served.
  type: ClusterIP
  # For NodePort and LoadBalancer. Left null, Kubernetes picks one.
  nodePort: null

gateway:
  replicas: 1
  # An existing Secret, each of whose values is a key good for every model. Edits need no restart.
  # While it is missing or empty, every model is closed. Left empty, only models with an apiKeysSecret need a key.
  apiKeysSecret: ""
  # The gateway's own environment, as in a pod spec. docs/serve.md lists the settings.
  env: []
  #  - {name: BATCHYARD_MAX_BODY_BYTES, value: "134217728"}
  #  - {name: BATCHYARD_MAX_QUEUED_BYTES, value: 256MiB}
  resources:
    requests: {cpu: 100m, memory: 128Mi}

operator:
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}

redis:
  # Any image with redis-server and redis-cli, version 7 or newer.
  image: redis:7.2-alpine
  # A Secret with the key `password`. Left empty, a password is generated and kept across upgrades.
  # Name one if the chart is rendered by `helm template`, as Argo CD does: that generates a new one each time.
  existingSecret: ""
  # At this size Redis refuses writes. Keep it well below the memory limit.
  maxMemory: 1gb
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1536Mi}
