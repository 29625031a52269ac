"""Tensors, and how they travel between stages.

This file must import nothing: the gateway uses `datatypes`, and may not import NumPy.
"""
