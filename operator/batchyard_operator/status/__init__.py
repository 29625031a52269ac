"""Derives each resource's status, and writes it."""
