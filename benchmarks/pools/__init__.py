"""Many models in one pool. Each scenario drives a real `batchyard serve`, and describes its method."""
