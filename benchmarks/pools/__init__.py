"""Measures many models in one pool. Each scenario drives a real `batchyard serve`, and gives its method."""
