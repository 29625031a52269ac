"""KServe's v1 protocol, which comes from TensorFlow Serving's REST API.

Its `GET` routes share their paths with others: `openai` serves `/v1/models`, and the console serves `/`.
"""

from batchyard.gateway.protocols.kserve_v1.endpoints import routes

__all__ = ["routes"]
