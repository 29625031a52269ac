apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata:
  name: siglip
spec:
  source: hf://google/siglip-base-patch16-224
