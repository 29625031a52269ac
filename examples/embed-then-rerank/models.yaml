apiVersion: batchyard.dev/v1alpha1
kind: ModelPool
metadata:
  name: search
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata:
  name: embedder
spec:
  source: hf://sentence-transformers/all-MiniLM-L6-v2
  pool: search
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata:
  name: reranker
spec:
  source: hf://cross-encoder/ms-marco-MiniLM-L6-v2
  pool: search
