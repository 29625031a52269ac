"""Faults and overload. Each scenario drives a real `batchyard serve`, and describes its method.

`schedule`, `verdicts` and `strain` decide, and do no I/O.
"""
