# Labels photos. Use it with `kubectl apply -f` or `batchyard serve`, then:
#   curl http://HOST:PORT/models/resnet-50 --data-binary @examples/cat.jpg
# That photo is "Chelsea the cat" by Stefan van der Walt, under CC0, from scikit-image's sample data.
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata:
  name: resnet-50
spec:
  source: hf://microsoft/resnet-50
