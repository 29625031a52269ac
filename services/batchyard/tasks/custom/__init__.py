"""Supports a user's own model: imports its classes, checks its declared tensors, and passes raw tensors."""
