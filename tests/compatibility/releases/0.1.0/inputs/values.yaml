# Each of these sets of values is given to the chart. Between them, they change every value.
everything on:
  image: {repository: registry.example/batchyard, tag: custom, pullPolicy: Always}
  imagePullSecrets: [{name: login}]
  env: [{name: HF_ENDPOINT, value: "https://hub.example"}]
  logLevel: debug
  logFormat: text
  monitoring:
    podMonitor: true
    alerts: true
    dashboard: true
    labels: {release: prometheus}
    from: [{podSelector: {matchLabels: {app: prometheus}}}]
  tracing: {endpoint: "http://collector.example:4318", sampleRatio: 0.25}
  poolDefaults: {idleSeconds: 60, infer: {gpus: 1}}
  nodeSelector: {role: system}
  tolerations: [{key: system, operator: Exists}]
  priorityClassName: urgent
  networkPolicy:
    extraFrom: [{podSelector: {matchLabels: {app: debug}}}]
    gatewayFrom: [{podSelector: {matchLabels: {app: search}}}]
  ingress: {enabled: true, className: nginx, host: models.example, tlsSecret: tls, annotations: {note: kept}}
  service: {type: NodePort, nodePort: 30080}
  gateway:
    replicas: 3
    drainSeconds: 40
    apiKeysSecret: keys
    env: [{name: BATCHYARD_MAX_ITEMS, value: "5"}]
    resources: {requests: {cpu: 300m}, limits: {memory: 3Gi}}
  operator: {resources: {requests: {cpu: 60m}}}
  redis: {image: "valkey/valkey:8", existingSecret: own, maxMemory: 2gb, resources: {limits: {memory: 4Gi}}}
everything off:
  sharedMemory: {enabled: false}
  networkPolicy: {enabled: false}
  gateway: {disruptionBudget: false}
  redis: {external: {url: "rediss://redis.example:6380/1", tlsSecret: redis-ca}}
