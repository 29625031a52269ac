# Generated from the typed specs by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferencemodels.batchyard.dev
spec:
  group: batchyard.dev
  scope: Namespaced
  names:
    kind: InferenceModel
    plural: inferencemodels
    singular: inferencemodel
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Source
      type: string
      jsonPath: .spec.source
    - name: Pool
      type: string
      jsonPath: .spec.pool
    - name: Task
      type: string
      jsonPath: .status.task
    - name: Serving
      type: string
      jsonPath: .status.servingRevision
      priority: 1
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Rollout
      type: string
      jsonPath: .status.rollout.state
    - name: Progress
      type: string
      jsonPath: .status.rollout.progress
      priority: 1
    - name: Agreement
      type: number
      jsonPath: .status.rollout.agreement
      priority: 1
    - name: Errors
      type: number
      jsonPath: .status.rollout.errorRate
      priority: 1
    - name: Serving-Errors
      type: number
      jsonPath: .status.rollout.servingErrorRate
      priority: 1
    - name: P99-ms
      type: number
      jsonPath: .status.rollout.p99Ms
      priority: 1
    - name: Serving-P99-ms
      type: number
      jsonPath: .status.rollout.servingP99Ms
      priority: 1
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: A model that Batchyard serves at /models/NAME.
        required:
        - spec
        properties:
          spec:
            type: object
            description: The model, and how to run it.
            required:
            - source
            properties:
              source:
                type: string
                description: 'A folder or one file: hf://ORG/NAME[/PATH][@REF], s3://BUCKET/PATH, gs://BUCKET/PATH,
                  az://CONTAINER/PATH, oci://REGISTRY/NAME:TAG, pvc://CLAIM/PATH, configmap://NAME or file://PATH.'
                maxLength: 1024
                x-kubernetes-validations:
                - rule: self.matches(r'^(hf://[\w.-]+/[\w.-]+(/[^@]*)?(@[\w./-]+)?|((s3|az|pvc)://[a-z0-9][-a-z0-9.]*|gs://[a-z0-9][-a-z0-9._]*)(/.*)?|oci://[\w.-]+(:\d+)?(/[a-z0-9][-a-z0-9._]*)+(:\w[\w.-]*|(:\w[\w.-]*)?@sha256:[0-9a-f]{64})(/.*)?|configmap://[a-z0-9][-a-z0-9.]*(/[\w.-]+)?|file://.+)$')
                  message: must be hf://ORG/NAME[/PATH][@REF], s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH,
                    oci://REGISTRY/NAME:TAG, pvc://CLAIM/PATH, configmap://NAME or file://PATH
              base:
                type: string
                description: The checkpoint that this model is a fine-tune of, which it then shares with the pool's
                  other fine-tunes. By default, a PEFT adapter's base is the hub id in its adapter_config.json.
                maxLength: 1024
                x-kubernetes-validations:
                - rule: self.matches(r'^(hf://[\w.-]+/[\w.-]+(/[^@]*)?(@[\w./-]+)?|((s3|az|pvc)://[a-z0-9][-a-z0-9.]*|gs://[a-z0-9][-a-z0-9._]*)(/.*)?|oci://[\w.-]+(:\d+)?(/[a-z0-9][-a-z0-9._]*)+(:\w[\w.-]*|(:\w[\w.-]*)?@sha256:[0-9a-f]{64})(/.*)?|configmap://[a-z0-9][-a-z0-9.]*(/[\w.-]+)?|file://.+)$')
                  message: must be hf://ORG/NAME[/PATH][@REF], s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH,
                    oci://REGISTRY/NAME:TAG, pvc://CLAIM/PATH, configmap://NAME or file://PATH
              revision:
                type: string
                description: Any text. Changing it reads the source again.
              task:
                type: string
                description: Hugging Face's name for the task. Detected from the checkpoint if left out.
                enum:
                - feature-extraction
                - sentence-similarity
                - text-classification
                - token-classification
                - text-ranking
                - image-classification
                - image-feature-extraction
                - zero-shot-image-classification
                - object-detection
                - automatic-speech-recognition
                - question-answering
                - zero-shot-classification
                - fill-mask
                - image-segmentation
                - depth-estimation
                - zero-shot-object-detection
                - audio-classification
                - sparse-embedding
                - multi-vector-embedding
                - tabular
                - tensor
              aliases:
                type: array
                description: Other names that callers may use.
                items:
                  type: string
                  pattern: ^[A-Za-z0-9][\w.:/-]*$
                  maxLength: 253
              parameters:
                type: object
                description: Defaults for each request's parameters, which callers may override.
                x-kubernetes-preserve-unknown-fields: true
              prompts:
                type: object
                description: Texts to put before an input, by name, beside the checkpoint's own. prompt_name chooses
                  one.
                additionalProperties:
                  type: string
              trustRemoteCode:
                type: boolean
                description: Lets a checkpoint run the Python code that comes with it, with all the rights of the
                  pool's pods.
              engine:
                type: string
                description: auto answers from torch at once, and on a CPU moves to ONNX Runtime or OpenVINO if
                  that is faster.
                enum:
                - auto
                - torch
                - compile
                - onnx
              precision:
                type: string
                description: On a GPU, auto is float16, or bfloat16 (float32 on a card without it) when the sample
                  inputs' activations are too large. On a CPU, auto is float32. int8 is for a CPU, and is less exact.
                enum:
                - auto
                - float32
                - float16
                - bfloat16
                - int8
              batching:
                type: object
                description: How items are put together.
                properties:
                  maxSize:
                    type: integer
                    description: The most items in one batch.
                    minimum: 1
                    maximum: 1024
                  maxWaitMilliseconds:
                    type: integer
                    description: How long a batch that is not full may wait for more items.
                    minimum: 0
                    maximum: 60000
                  fixedSize:
                    type: boolean
                    description: Pads every batch to maxSize, for a model that takes one shape only.
              timeoutSeconds:
                type: integer
                description: The limit for a whole request, cold start included.
                minimum: 1
                maximum: 86400
              maxQueued:
                type: integer
                description: The most items of one key that are admitted and not yet answered. Callers without a
                  key count as one. Beyond it, they get a 429. By default, 10000.
                minimum: 1
                maximum: 1000000000
              pinned:
                type: boolean
                description: Loads the model at the start and never evicts it. One with a pool of its own always
                  is.
              apiKeysSecret:
                type: string
                description: A Secret, each of whose values is a key for this model. Missing or empty, it closes
                  the model.
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                maxLength: 253
              quotas:
                type: object
                description: Limits for each key, by its name in its Secret or folder. They hold for all gateways
                  together. "*" is for each other key, and for all callers without a key as one. Editing them reloads
                  nothing.
                maxProperties: 1000
                additionalProperties:
                  type: object
                  properties:
                    inputsPerSecond:
                      type: number
                      description: The most inputs that the key may send in a second, on average. Beyond it, the
                        key gets a 429.
                      minimum: 0.001
                      maximum: 1000000000
                    maxQueued:
                      type: integer
                      description: The most inputs of the key that are admitted and not yet answered. Beyond it,
                        the key gets a 429.
                      minimum: 1
                      maximum: 1000000000
                    priority:
                      type: string
                      description: The highest priority at which the key's requests run. One that asks for more
                        is lowered to it. high lets the key ask for high priority, which otherwise needs a global
                        key.
                      enum:
                      - high
                      - normal
                      - low
                    weight:
                      type: number
                      description: The key's share of the model while other keys wait too, in proportion to their
                        weights.
                      minimum: 0.01
                      maximum: 1000
                x-kubernetes-validations:
                - rule: self.all(name, name.matches(r'^(\*|[-._a-zA-Z0-9]{1,253}|(env|file|folder|secret)#[1-9][0-9]{0,8})$'))
                  message: 'each quota must be named "*" or as its key is: with at most 253 letters, digits, "-",
                    "_" and ".", or by position, as in file#2'
              examples:
                type: array
                description: Requests that a new revision must answer before it takes over.
                maxItems: 100
                items:
                  type: object
                  required:
                  - inputs
                  properties:
                    inputs:
                      description: The inputs of a request to /models/NAME. Give a picture or a recording in base64.
                      x-kubernetes-preserve-unknown-fields: true
                    parameters:
                      type: object
                      description: The parameters of that request. They override the model's defaults.
                      x-kubernetes-preserve-unknown-fields: true
                    expect:
                      description: What the answer must match. Objects match on the keys given, lists on their first
                        entries, and numbers within 0.01. Without it, any answer will do.
                      x-kubernetes-preserve-unknown-fields: true
              rollout:
                type: object
                description: How an update is tested on live traffic before it takes over. Editing this makes no
                  new revision.
                properties:
                  mode:
                    type: string
                    description: immediate cuts over once the examples pass. shadow first copies live requests to
                      the new revision, and compares its answers. canary first lets it answer live requests.
                    enum:
                    - immediate
                    - shadow
                    - canary
                  percent:
                    type: number
                    description: The share of requests that are copied to the new revision, or answered by it. By
                      default, 10.
                    minimum: 0
                    maximum: 100
                  minRequests:
                    type: integer
                    description: How many requests the new revision must have had before any decision. By default,
                      100.
                    minimum: 1
                    maximum: 1000000000
                  minAgreement:
                    type: number
                    description: In shadow mode, the share of compared answers that must agree. By default, 0.95.
                    minimum: 0
                    maximum: 1
                  maxErrorRate:
                    type: number
                    description: By how much the new revision's error rate may exceed the serving revision's. By
                      default, 0.01.
                    minimum: 0
                    maximum: 1
                  promote:
                    type: string
                    description: With manual, a revision that has passed in shadow or canary mode waits until mode
                      is immediate.
                    enum:
                    - auto
                    - manual
              custom:
                type: object
                description: Your own classes, in place of a built-in task.
                required:
                - model
                properties:
                  model:
                    type: string
                    description: module:Class of a batchyard.Model, in the source folder or importable in the image.
                    pattern: ^[A-Za-z_][\w.]*:[A-Za-z_]\w*$
                  processor:
                    type: string
                    description: module:Class of a batchyard.Processor, found in the same way. Without one, callers
                      send tensors.
                    pattern: ^[A-Za-z_][\w.]*:[A-Za-z_]\w*$
                  options:
                    type: object
                    description: Given to both classes as context.options. Callers cannot set these.
                    x-kubernetes-preserve-unknown-fields: true
                  source:
                    type: string
                    description: Where the code is, in any form that spec.source takes. Without it, the code is
                      in spec.source.
                    maxLength: 1024
                    x-kubernetes-validations:
                    - rule: self.matches(r'^(hf://[\w.-]+/[\w.-]+(/[^@]*)?(@[\w./-]+)?|((s3|az|pvc)://[a-z0-9][-a-z0-9.]*|gs://[a-z0-9][-a-z0-9._]*)(/.*)?|oci://[\w.-]+(:\d+)?(/[a-z0-9][-a-z0-9._]*)+(:\w[\w.-]*|(:\w[\w.-]*)?@sha256:[0-9a-f]{64})(/.*)?|configmap://[a-z0-9][-a-z0-9.]*(/[\w.-]+)?|file://.+)$')
                      message: must be hf://ORG/NAME[/PATH][@REF], s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH,
                        oci://REGISTRY/NAME:TAG, pvc://CLAIM/PATH, configmap://NAME or file://PATH
              pool:
                type: string
                description: The ModelPool whose pods this model shares with others.
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                maxLength: 51
              dedicatedPool:
                type: object
                description: The model's own pods, if it names no pool. The chart's values give the defaults.
                properties:
                  image:
                    type: string
                    description: An image built FROM Batchyard's, for CUDA or for system libraries.
                  packages:
                    type: array
                    description: pip requirements, such as emoji==2.14.0, that the pool's stages install. They need
                      no image build.
                    items:
                      type: string
                      x-kubernetes-validations:
                      - rule: '!self.startsWith(''-'')'
                        message: 'packages takes requirements, and no options: to choose an index, set PIP_INDEX_URL
                          in the pool''s env'
                  env:
                    type: array
                    description: Environment variables of all the pool's containers, as in a pod spec.
                    items:
                      type: object
                      required:
                      - name
                      properties:
                        name:
                          type: string
                          description: The variable's name.
                          pattern: ^[-._a-zA-Z][-._a-zA-Z0-9]*$
                        value:
                          type: string
                          description: Its value.
                          pattern: ^[^\x00]*$
                        valueFrom:
                          type: object
                          description: 'In place of a value: a secretKeyRef, configMapKeyRef or the like, as in
                            a pod spec.'
                          x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-validations:
                      - rule: '!(self.name in [''BATCHYARD_POOL'', ''BATCHYARD_TEMPLATE'', ''BATCHYARD_MONITOR_PORT''])'
                        message: Batchyard sets BATCHYARD_POOL, BATCHYARD_TEMPLATE, BATCHYARD_MONITOR_PORT
                  envFrom:
                    type: array
                    description: Secrets and ConfigMaps whose keys become variables of all the pool's containers,
                      as in a pod spec.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  volumes:
                    type: array
                    description: More volumes of all the pool's pods, as in a pod spec.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  volumeMounts:
                    type: array
                    description: Where all the pool's containers mount those volumes, as in a pod spec.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  serviceAccountName:
                    type: string
                    description: The ServiceAccount of the pool's pods, for a cloud's workload identity.
                  podLabels:
                    type: object
                    description: Labels of the pool's pods.
                    additionalProperties:
                      type: string
                  podAnnotations:
                    type: object
                    description: Annotations of the pool's pods.
                    additionalProperties:
                      type: string
                  priorityClassName:
                    type: string
                    description: The PriorityClass of the pool's pods.
                  cache:
                    type: object
                    description: How many models each infer pod keeps loaded.
                    properties:
                      maxModels:
                        type: integer
                        description: The most models that an infer pod holds. By default, any number.
                        minimum: 1
                      maxMemory:
                        description: The most memory that their weights take on its device, such as 8Gi. By default,
                          70% of it.
                        pattern: ^([1-9][0-9]{0,17}(\.[0-9]+)?|0\.[0-9]*[1-9][0-9]*)([KMGT]i|[kMGT])?$
                        minimum: 1
                        x-kubernetes-int-or-string: true
                  sharedMemory:
                    type: object
                    description: Where tensors cross between stages.
                    properties:
                      size:
                        description: The most that tensors take on one node while they wait for a stage. By default,
                          1Gi.
                        pattern: ^([1-9][0-9]{0,17}(\.[0-9]+)?|0\.[0-9]*[1-9][0-9]*)([KMGT]i|[kMGT])?$
                        minimum: 1
                        x-kubernetes-int-or-string: true
                  downloads:
                    type: object
                    description: Where sources and built engines are kept.
                    properties:
                      claimName:
                        type: string
                        description: A PersistentVolumeClaim that keeps downloads and built engines across pods.
                      maxSize:
                        description: The most that they take. Those not in use are deleted, least recently used
                          first.
                        pattern: ^([1-9][0-9]{0,17}(\.[0-9]+)?|0\.[0-9]*[1-9][0-9]*)([KMGT]i|[kMGT])?$
                        minimum: 1
                        x-kubernetes-int-or-string: true
                  idleSeconds:
                    type: integer
                    description: How long a stage must need fewer replicas before it loses them.
                    minimum: 0
                  autoscaling:
                    type: string
                    description: With external, the operator never writes replicas, and leaves them to an HPA or
                      KEDA.
                    enum:
                    - builtin
                    - external
                  preprocess:
                    type: object
                    description: The workers that turn requests into tensors.
                    properties:
                      minReplicas:
                        type: integer
                        description: The fewest workers. With 0 there are none while the pool is idle, and a request
                          brings them back.
                        minimum: 0
                      maxReplicas:
                        type: integer
                        description: The most workers. Left out, it is never below minReplicas.
                        minimum: 1
                      targetRequests:
                        type: integer
                        description: A worker is added for each this many items that wait for the stage or are in
                          it.
                        minimum: 1
                      resources:
                        type: object
                        description: Requests and limits of each worker's container.
                        properties:
                          requests:
                            type: object
                            description: What the container is sure to get, as in a pod spec.
                            x-kubernetes-preserve-unknown-fields: true
                          limits:
                            type: object
                            description: The most that it may use, as in a pod spec.
                            x-kubernetes-preserve-unknown-fields: true
                    x-kubernetes-validations:
                    - rule: '!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas'
                      message: minReplicas must not exceed maxReplicas
                  infer:
                    type: object
                    description: The pod that holds the weights and runs batches.
                    properties:
                      minReplicas:
                        type: integer
                        description: The fewest infer pods. With 0 there is none while the pool is idle, and a request
                          brings it back.
                        minimum: 0
                      maxReplicas:
                        type: integer
                        description: The most infer pods. Left out, it is never below minReplicas.
                        minimum: 1
                      targetRequests:
                        type: integer
                        description: A pod is added for each this many items that wait for the stage or are in it.
                        minimum: 1
                      resources:
                        type: object
                        description: Requests and limits of the infer container. Its threads follow the CPU limit.
                        properties:
                          requests:
                            type: object
                            description: What the container is sure to get, as in a pod spec.
                            x-kubernetes-preserve-unknown-fields: true
                          limits:
                            type: object
                            description: The most that it may use, as in a pod spec.
                            x-kubernetes-preserve-unknown-fields: true
                      gpus:
                        type: integer
                        description: 1 asks for an nvidia.com/gpu, and the model then refuses to run without one.
                        minimum: 0
                        maximum: 1
                      nodeSelector:
                        type: object
                        description: Labels of the nodes that the pool's pods may run on.
                        additionalProperties:
                          type: string
                      tolerations:
                        type: array
                        description: Tolerations of all the pool's pods.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                      runtimeClassName:
                        type: string
                        description: The infer pod's RuntimeClass, where the GPU needs one.
                      image:
                        type: string
                        description: The image of the infer pods alone, so that the workers need not pull a CUDA
                          image.
                      affinity:
                        type: object
                        description: The affinity of the infer pods, as in a pod spec. It is added to Batchyard's
                          own.
                        x-kubernetes-preserve-unknown-fields: true
                      topologySpreadConstraints:
                        type: array
                        description: How the infer pods spread, as in a pod spec. One without a labelSelector counts
                          this pool's.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                    x-kubernetes-validations:
                    - rule: '!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas'
                      message: minReplicas must not exceed maxReplicas
                  postprocess:
                    type: object
                    description: The workers that turn tensors into answers.
                    properties:
                      minReplicas:
                        type: integer
                        description: The fewest workers. With 0 there are none while the pool is idle, and a request
                          brings them back.
                        minimum: 0
                      maxReplicas:
                        type: integer
                        description: The most workers. Left out, it is never below minReplicas.
                        minimum: 1
                      targetRequests:
                        type: integer
                        description: A worker is added for each this many items that wait for the stage or are in
                          it.
                        minimum: 1
                      resources:
                        type: object
                        description: Requests and limits of each worker's container.
                        properties:
                          requests:
                            type: object
                            description: What the container is sure to get, as in a pod spec.
                            x-kubernetes-preserve-unknown-fields: true
                          limits:
                            type: object
                            description: The most that it may use, as in a pod spec.
                            x-kubernetes-preserve-unknown-fields: true
                    x-kubernetes-validations:
                    - rule: '!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas'
                      message: minReplicas must not exceed maxReplicas
            x-kubernetes-validations:
            - rule: '!has(self.custom) || ((!has(self.engine) || self.engine == ''auto'') && (!has(self.precision)
                || self.precision == ''auto''))'
              message: 'engine and precision apply to built-in tasks: a custom model chooses its own'
            - rule: self.?engine.orValue('auto') != 'onnx' || (!(self.?precision.orValue('auto') in ['float16',
                'bfloat16']) && self.?dedicatedPool.?infer.?gpus.orValue(0) == 0)
              message: 'the onnx engine runs float32 on a CPU, or int8: with a GPU or 16 bits, use engine auto or
                torch'
            - rule: self.?precision.orValue('auto') != 'int8' || (self.?engine.orValue('auto') in ['auto', 'onnx']
                && self.?dedicatedPool.?infer.?gpus.orValue(0) == 0)
              message: 'precision int8 runs on ONNX Runtime and a CPU: use engine auto or onnx, and no GPU'
            - rule: '!has(self.custom) || !has(self.prompts) || size(self.prompts) == 0'
              message: 'prompts apply to built-in tasks: give a custom model its prompts in custom.options'
            - rule: '!has(self.custom) || !has(self.base)'
              message: 'base applies to built-in tasks: leave it out of a custom model'
            - rule: '!has(self.base) || !self.base.startsWith(''configmap://'')'
              message: a base cannot be in a ConfigMap, which holds 1 MiB at most
            - rule: '!has(self.pool) || !has(self.dedicatedPool)'
              message: give either pool or dedicatedPool, not both
          status:
            type: object
            description: What the operator last saw.
            properties:
              observedGeneration:
                type: integer
                description: The generation that this describes.
              servingRevision:
                type: string
                description: 'The revision that requests go to: a commit, for an hf:// source.'
              servingRevisionName:
                type: string
                description: That revision, as the header Batchyard-Revision names it.
              task:
                type: string
                description: The task, as given or detected.
              resolved:
                type: object
                description: The source as it was resolved, kept so that a restart serves the same files.
                properties:
                  source:
                    type: string
                    description: spec.source at that time.
                  revision:
                    type: string
                    description: spec.revision at that time.
                  pinned:
                    type: string
                    description: The source, fixed to the files that it then meant.
                  customSource:
                    type: string
                    description: spec.custom.source at that time.
                  customPinned:
                    type: string
                    description: That source, fixed to the code that it then meant.
                  base:
                    type: string
                    description: spec.base at that time.
                  basePinned:
                    type: string
                    description: The base of a fine-tune, fixed to the files that it then meant.
              serving:
                type: string
                description: The operator's record of the revision that serves. It outlasts a failed update.
              update:
                type: string
                description: The operator's record of the update under test. It keeps a rejection across restarts.
              rollout:
                type: object
                description: The update that is being tested, or that was rejected.
                properties:
                  revision:
                    type: string
                    description: The candidate, as the header Batchyard-Revision names it.
                  state:
                    type: string
                    description: testing, waiting or rejected.
                  mode:
                    type: string
                    description: immediate, shadow or canary.
                  message:
                    type: string
                    description: What the rollout is doing or waiting for, or why it was rejected.
                  error:
                    type: string
                    description: Why the candidate was rejected, or cannot be loaded.
                  progress:
                    type: string
                    description: requests/minRequests, in shadow or canary mode.
                  requests:
                    type: integer
                    description: How many live requests the candidate has had.
                  minRequests:
                    type: integer
                    description: How many it needs before a decision in shadow or canary mode.
                  dropped:
                    type: integer
                    description: The requests that the candidate missed through no fault of its own.
                  agreement:
                    type: number
                    description: The share of compared answers that agreed, from 0 to 1.
                  errorRate:
                    type: number
                    description: The share of its requests that the candidate failed, from 0 to 1.
                  servingErrorRate:
                    type: number
                    description: The share of its requests that the serving revision failed.
                  p50Ms:
                    type: number
                    description: The candidate's median latency, in milliseconds.
                  p99Ms:
                    type: number
                    description: The candidate's 99th percentile of latency, in milliseconds.
                  servingP50Ms:
                    type: number
                    description: The serving revision's median latency, in milliseconds.
                  servingP99Ms:
                    type: number
                    description: The serving revision's 99th percentile of latency, in milliseconds.
              conditions:
                type: array
                description: Ready, Reconciling and Stalled.
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
                items:
                  type: object
                  required:
                  - type
                  - status
                  properties:
                    type:
                      type: string
                      description: Ready, Reconciling or Stalled.
                    status:
                      type: string
                      description: True or False.
                    reason:
                      type: string
                      description: The cause, in one word.
                    message:
                      type: string
                      description: The cause, in a sentence.
                    observedGeneration:
                      type: integer
                      description: The generation judged.
                    lastTransitionTime:
                      type: string
                      description: When status last changed.
                      format: date-time
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^[a-z0-9]([-a-z0-9]*[a-z0-9])?$') && size(self.metadata.name) <= 51
          message: metadata.name must be at most 51 lower-case letters, digits and inner dashes
