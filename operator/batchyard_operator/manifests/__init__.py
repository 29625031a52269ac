"""Builds the Kubernetes objects of a pool."""
