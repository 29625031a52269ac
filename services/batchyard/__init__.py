"""Batched model serving. The names that are exported here are all that a model's author needs."""

from batchyard.authoring import Context, Item, Model, Processor, Request, TensorSpec
from batchyard.errors import FatalError, InvalidInput

__all__ = ["Context", "FatalError", "InvalidInput", "Item", "Model", "Processor", "Request", "TensorSpec"]
