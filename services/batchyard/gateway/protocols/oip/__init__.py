"""The Open Inference Protocol (OIP), under `/v2`, which Triton's and KServe's clients speak."""

from batchyard.gateway.protocols.oip.endpoints import routes

__all__ = ["routes"]
