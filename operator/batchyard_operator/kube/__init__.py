"""Talks to the Kubernetes API server, and caches what it has read."""
