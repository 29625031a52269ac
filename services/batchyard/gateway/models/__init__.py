"""Finds models in the registry, decides who may use them, and loads and unloads them."""
