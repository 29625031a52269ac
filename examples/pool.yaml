# Four models share three processes, with room for three. Use it with `kubectl apply -f` or `batchyard serve`, then:
#   curl http://HOST:PORT/models/e5-small -d '{"inputs": "query: Hello, world"}'
#   curl http://HOST:PORT/models/vit --data-binary @examples/cat.jpg
#   curl http://HOST:PORT/models
# A model is loaded by its first request, in the place of the one that was used least recently.
apiVersion: batchyard.dev/v1alpha1
kind: ModelPool
metadata:
  name: shared
spec:
  cache: {maxModels: 3}
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata:
  name: minilm
spec:
  source: hf://sentence-transformers/all-MiniLM-L6-v2
  pool: shared
  pinned: true # loaded at the start, and never evicted
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata:
  name: e5-small
spec:
  source: hf://intfloat/e5-small-v2
  pool: shared
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata:
  name: resnet-50
spec:
  source: hf://microsoft/resnet-50
  pool: shared
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata:
  name: vit
spec:
  source: hf://google/vit-base-patch16-224
  pool: shared
