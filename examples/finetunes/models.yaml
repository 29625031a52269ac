# Two LoRA adapters that share one copy of their base. Run train.py first, which writes them.
apiVersion: batchyard.dev/v1alpha1
kind: ModelPool
metadata:
  name: support
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata:
  name: topic
spec:
  source: file://adapters/topic
  pool: support
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata:
  name: mood
spec:
  source: file://adapters/mood
  pool: support
