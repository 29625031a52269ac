# The image of the operator, the gateway and, unless they name another, the pools. `make image` builds it.
image:
  repository: batchyard
  # Left empty, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
# Of every pod, the pools' too.
imagePullSecrets: []
#  - name: registry-login

# Environment of the operator and of every pool, as in a pod spec: HF_TOKEN, HF_ENDPOINT, proxies.
env: []
#  - name: HF_TOKEN
#    valueFrom: {secretKeyRef: {name: hugging-face, key: token}}

# Of the operator and the gateway: debug, info, warning or error.
logLevel: info
# Of every pod but Redis: json or text.
logFormat: json

monitoring:
  # Has the Prometheus Operator scrape port 19731 of the gateway, the operator and every pool.
  podMonitor: false
  # A PrometheusRule with the alerts in monitoring/alerts.yaml.
  alerts: false
  # A ConfigMap with monitoring/dashboard.json, labelled for Grafana's sidecar.
  dashboard: false
  # For those three, such as the label by which your Prometheus selects them.
  labels: {}
  # The peers that the network policies let reach that port, which asks for no key.
  # Left empty: with podMonitor any pod of the cluster, and otherwise none.
  from: []

tracing:
  # An OpenTelemetry collector's OTLP/HTTP address, such as http://collector:4318. Left empty, traces are off.
  endpoint: ""
  # The share of requests that are traced, of those whose caller has not decided.
  sampleRatio: 1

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

sharedMemory:
  # The nodes' /dev/shm, as a hostPath PersistentVolume. Without it, tensors go through Redis.
  enabled: true

# Where the gateway, the operator and Redis run. For the pools, see poolDefaults.infer.
nodeSelector: {}
tolerations: []
priorityClassName: ""

networkPolicy:
  # Only Batchyard's pods reach Redis, and none reaches the operator or a pool.
  enabled: true
  # Peers that may reach those all the same, on any port.
  extraFrom: []
  # The only peers that may reach the gateway. Left empty, the chart has no policy for it.
  gatewayFrom: []
  #  - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ingress}}

ingress:
  enabled: false
  className: ""
  # Left empty, every host.
  host: ""
  # An existing Secret with the host's certificate.
  tlsSecret: ""
  # Raise your controller's limits on the size of a body and the time to an answer here.
  annotations: {}

service:
  # ClusterIP, NodePort or LoadBalancer. Unless you give it keys, whoever reaches the gateway is served.
  type: ClusterIP
  # For NodePort and LoadBalancer. Left null, Kubernetes picks one.
  nodePort: null

gateway:
  replicas: 2
  # With several replicas, a drain takes one at a time. Turn this off if you have a budget of your own for them.
  disruptionBudget: true
  # How long a gateway that is being stopped goes on with its open requests. Keep it above the models' timeoutSeconds.
  drainSeconds: 130
  # An existing Secret, each of whose values is a key good for every model. Edits need no restart.
  # While it is missing or empty, every model is closed. Left empty, only models with an apiKeysSecret need a key.
  apiKeysSecret: ""
  # The gateway's own environment, as in a pod spec. docs/settings.md lists the settings.
  env: []
  #  - {name: BATCHYARD_MAX_BODY_BYTES, value: "134217728"}
  #  - {name: BATCHYARD_MAX_QUEUED_BYTES, value: 256MiB}
  # Its memory limit is 2Gi, unless you set limits, another memory request, or a limit of bytes in env.
  resources:
    requests: {cpu: 100m, memory: 128Mi}

operator:
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}

redis:
  # A Redis of your own, in place of the chart's: version 7 or newer, not a Redis Cluster, with no eviction.
  external:
    # redis:// or rediss://, as [USER@]HOST:PORT/DB. Each release needs a database of its own.
    # The password is that of existingSecret.
    url: ""
    # A Secret whose ca.crt is trusted, besides the image's authorities, to sign the server's certificate.
    tlsSecret: ""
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
