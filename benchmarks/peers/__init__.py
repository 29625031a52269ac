"""Serves the workloads with the servers that Batchyard is compared with, its peers.

They run in a virtual environment of their own, and take their settings from the PEER_* variables.
"""
