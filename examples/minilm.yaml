apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata:
  name: minilm
spec:
  source: hf://sentence-transformers/all-MiniLM-L6-v2
