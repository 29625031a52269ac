# The image of the operator, the gateway and, unless they name another, the pools. `make image` builds it.
image:
  repository: batchyard
  # If this is empty, the chart's appVersion is used.
  tag: ""
  pullPolicy: IfNotPresent
# The pull secrets of every pod, including the pools' pods.
imagePullSecrets: []
#  - name: registry-login

# The securityContext of every pod, including the pools' pods. fsGroup lets a pool write to a new disk.
# On OpenShift, which assigns the ids itself, set all three to null.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001

# Environment variables for the operator and every pool, as in a pod spec. Set HF_TOKEN or a proxy here.
# Calls to Kubernetes and to Redis never use a proxy.
env: []
#  - name: HF_TOKEN
#    valueFrom: {secretKeyRef: {name: hugging-face, key: token}}

# The log level of the operator and the gateway: debug, info, warning or error.
logLevel: info
# The log format of every pod except Redis: json or text.
logFormat: json

monitoring:
  # Create PodMonitors, so that the Prometheus Operator scrapes
  # port 19731 of the gateway, the operator and every pool.
  podMonitor: false
  # Create a PrometheusRule with the alerts in monitoring/alerts.yaml.
  alerts: false
  # Create a ConfigMap with monitoring/dashboard.json, labelled for Grafana's sidecar.
  dashboard: false
  # Labels for the objects above, such as the label by which your Prometheus selects them.
  labels: {}
  # The peers that the network policies allow to reach port 19731, which asks for no key.
  # If this is empty, any pod of the cluster may reach it when podMonitor is on, and otherwise none may.
  from: []

tracing:
  # An OpenTelemetry collector's OTLP/HTTP address, such as http://collector:4318.
  # If this is empty, tracing is off.
  endpoint: ""
  # The share of requests to trace. A caller's own sampling decision overrides it.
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
  # Give pools their node's /dev/shm, as a hostPath PersistentVolume. Without it, tensors go through Redis.
  enabled: true

# Where the gateway, the operator and Redis run. For the pools, see poolDefaults.infer.
nodeSelector: {}
tolerations: []
priorityClassName: ""

networkPolicy:
  # Allow only Batchyard's pods to reach Redis, and allow no pod to reach the operator or a pool.
  enabled: true
  # Other peers that may reach Redis, the operator and the pools, on any port.
  extraFrom: []
  # The only peers that may reach the gateway. If this is empty, the chart makes no policy for the gateway.
  gatewayFrom: []
  #  - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ingress}}

ingress:
  enabled: false
  className: ""
  # If this is empty, the Ingress matches every host.
  host: ""
  # An existing Secret with the host's certificate.
  tlsSecret: ""
  # Raise your controller's limits on the size of a body and the time to an answer here.
  annotations: {}

service:
  # The type is ClusterIP, NodePort or LoadBalancer. Without API keys, anyone who reaches the gateway is served.
  type: ClusterIP
  # The node port for NodePort and LoadBalancer. If this is null, Kubernetes picks one.
  nodePort: null
  # Annotations of the gateway's Service, such as those that configure a cloud's load balancer.
  annotations: {}

gateway:
  replicas: 2
  # Let a HorizontalPodAutoscaler choose the number of gateways, in place of replicas. It needs metrics-server.
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 10
    # This is a share of resources.requests.cpu. A busy gateway uses one core, so raise that request to match.
    targetCPUUtilizationPercentage: 70
  podAnnotations: {}
  # Also serve the Open Inference Protocol over gRPC, on port 8001 of the Service.
  grpc:
    enabled: false
    # A Service balances connections, not calls. At this age a client opens a new one, so new gateways get their share.
    connectionSeconds: 300
  # How long an idle connection stays open. Keep it above your load balancer's limit: Google's is 600 s.
  keepAliveSeconds: 75
  # Make a node drain take one gateway at a time. Turn this off if you have your own budget for the gateways.
  disruptionBudget: true
  # How long a stopping gateway keeps answering its open requests. Keep it above the models' timeoutSeconds.
  drainSeconds: 130
  # An existing Secret, each of whose values is an API key for every model. Edits need no restart.
  # While it is missing or empty, every model is closed.
  # If no Secret is named here, only models with their own apiKeysSecret need a key.
  apiKeysSecret: ""
  # The gateway's own environment, as in a pod spec. docs/settings.md lists the settings.
  env: []
  #  - {name: BATCHYARD_MAX_BODY_BYTES, value: "134217728"}
  #  - {name: BATCHYARD_MAX_QUEUED_BYTES, value: 256MiB}
  # The memory limit is 2Gi, unless you set limits, another memory request, or a limit of bytes in env.
  resources:
    requests: {cpu: 100m, memory: 128Mi}

operator:
  # Several operators elect a leader with a Lease, and each needs a node of its own.
  replicas: 1
  podAnnotations: {}
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}

redis:
  # A Redis of your own, in place of the chart's: version 7 or newer, not a Redis Cluster, with no eviction.
  external:
    # The URL is redis:// or rediss://, then [USER@]HOST:PORT/DB. Each release needs a database of its own.
    # Put the password in existingSecret.
    url: ""
    # A Secret whose ca.crt is trusted, besides the image's authorities, to sign the server's certificate.
    tlsSecret: ""
  standby:
    # Run a second, empty Redis on another node, which the operator promotes if the first falls silent.
    # It cannot be combined with external.url.
    enabled: false
  # Any image with redis-server and redis-cli, version 7 or newer. CRI-O needs the registry in the name.
  image: docker.io/library/redis:7.2-alpine
  # A Secret with the key `password`. If none is named, a password is generated and kept across upgrades.
  # Name one if the chart is rendered by `helm template`, as Argo CD does.
  # Otherwise each rendering generates a new password.
  existingSecret: ""
  # At this size Redis refuses writes. Keep it well below the memory limit.
  maxMemory: 1gb
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1536Mi}
