"""The HTTP API of Hugging Face's text-embeddings-inference, under `/tei/NAME` and at the root.

endpoints   Adds the routes, chooses the model, and runs the request.
base_url    Decides which route a body stands for, when it is sent to the base URL itself.
info        Describes a model as `/info` does.
forms       Defines each route's body, its items and its parameters, and writes its answer.
abilities   Says which models can do each job.

`/rerank` and `/embeddings` belong to other protocols too, so they are in `rerank` and `openai`.
"""

from batchyard.gateway.protocols.tei.endpoints import routes

__all__ = ["routes"]
