"""The Kubernetes operator: it turns each `InferenceModel` into three Deployments, and scales them."""
