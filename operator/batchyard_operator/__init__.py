"""The Kubernetes operator: it gives each pool three Deployments, and scales them. Start at `reconcile`."""
