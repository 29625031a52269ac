"""Talks to the Kubernetes API server, and caches what it has read. Only `client` makes the calls."""
