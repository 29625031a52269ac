# Labels photos. Use it with `kubectl apply -f` or `batchyard serve`, then:
#   curl --data-binary @cat.jpg -H 'Content-Type: image/jpeg' http://HOST:PORT/models/resnet-50
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata:
  name: resnet-50
spec:
  source: hf://microsoft/resnet-50
