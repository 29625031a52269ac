apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata:
  name: scale
spec:
  source: file://.
  custom:
    model: model:Scale
    processor: model:Numbers
    options: {factor: 3}
