"""The Open Inference Protocol (OIP), which Triton's and KServe's clients speak.

`endpoints` serves it over REST, under `/v2`. The gRPC server calls the same `inference` and `repository`.
"""

from batchyard.gateway.protocols.oip.endpoints import routes

__all__ = ["routes"]
