"""Decides how many replicas each stage has, and keeps workers beside infer. Nothing here does I/O.

The arithmetic is in `batchyard.registry.autoscaling`, which `batchyard serve` shares. `autoscaler` feeds it
and holds its state, and `placement` handles nodes.
"""
