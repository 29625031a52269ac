# This edit is applied once everything serves. It fails, so that only the stored status knows what is served.
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: badly-edited}
spec:
  source: pvc://weights/missing
  custom: {model: 'model:Scale', processor: 'model:Numbers', options: {factor: 6}}
  pool: shared
