"""Builds the Kubernetes objects of a pool. The functions are pure, so one spec always gives one result."""
