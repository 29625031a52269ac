"""Tensors, and how they travel between stages. This file imports nothing, so the gateway needs no NumPy."""
