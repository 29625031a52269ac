# Both the operator and `batchyard serve` are given these. They cover each kind of download, and each field
# of a model's spec.
apiVersion: batchyard.dev/v1alpha1
kind: ModelPool
metadata: {name: shared}
spec:
  infer: {maxReplicas: 1}
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: embedder}
spec:
  source: hf://org/bert
  task: feature-extraction
  engine: torch
  precision: float32
  pool: shared
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: ranker}
spec:
  source: hf://org/bert@main
  trustRemoteCode: true
  engine: torch
  pool: shared
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: never-loaded}
spec:
  source: hf://org/bert
  engine: onnx
  precision: int8
  pool: shared
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: from-hub}
spec:
  source: hf://org/code
  revision: second
  aliases: [org/Code]
  parameters: {offset: 0.5}
  batching: {maxSize: 4, maxWaitMilliseconds: 2, fixedSize: true}
  timeoutSeconds: 280
  maxQueued: 3
  pinned: true
  custom:
    model: model:Scale
    processor: model:Numbers
    options: {factor: 2, nested: {whole: 1.0, list: [é, true]}}
  pool: shared
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: from-bucket}
spec:
  source: s3://bucket/code
  custom: {model: 'model:Scale', processor: 'model:Numbers', options: {factor: 3}}
  pool: shared
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: from-claim}
spec:
  source: pvc://weights/model
  custom: {model: 'model:Scale', processor: 'model:Numbers', options: {factor: 4}}
  apiKeysSecret: keys
  pool: shared
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: from-config-map}
spec:
  source: configmap://negate
  custom: {model: 'negate:Negate'}
  dedicatedPool: {cache: {maxModels: 1}, idleSeconds: 600}
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: stream}
spec:
  source: hf://org/code
  custom: {model: 'model:OneByOne', processor: 'model:Words'}
  pool: shared
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: badly-edited}
spec:
  source: hf://org/code
  custom: {model: 'model:Scale', processor: 'model:Numbers', options: {factor: 5}}
  pool: shared
---
apiVersion: v1
kind: ConfigMap
metadata: {name: negate}
data:
  negate.py: |
    from batchyard import Model, TensorSpec

    class Negate(Model):
        inputs = outputs = (TensorSpec("x", "float32", [2]),)

        def predict(self, batch):
            return [{"x": -item["x"]} for item in batch]
binaryData: {blob.dat: AAH/}
---
apiVersion: v1
kind: Secret
metadata: {name: keys}
data: {key: a2V5LWZvci1vbmU=} # key-for-one
