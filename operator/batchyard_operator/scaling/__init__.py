"""Decides how many replicas each stage has, and keeps workers beside infer. Nothing here does I/O.

`replica_policy` is the arithmetic, `autoscaler` feeds it and holds its state, and `placement` handles nodes.
"""
