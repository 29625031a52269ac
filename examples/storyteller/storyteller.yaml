#   batchyard serve examples/storyteller
#   curl -N localhost:8000/v2/models/storyteller/generate_stream -d '{"text_input": "Once upon a time"}'
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata:
  name: storyteller
spec:
  source: file://.
  custom:
    model: model:Storyteller
    options: {checkpoint: distilbert/distilgpt2}
  parameters: {max_tokens: 40}
  batching: {maxSize: 16}
