"""Runs networks on torch, eagerly or compiled, on a CPU or a GPU."""
