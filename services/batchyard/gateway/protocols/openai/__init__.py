"""OpenAI's API.

embeddings      Serves `/v1/embeddings`, and the paths under which other servers offer the same.
audio           Serves `/v1/audio/transcriptions` and `/v1/audio/translations`.
audio_form      Reads their form, and turns its fields into the task's parameters.
transcripts     Writes a transcript in each response format.
models          Serves `/v1/models`.
"""

from fastapi import APIRouter

from batchyard.gateway.protocols.openai import audio, embeddings, models
from batchyard.gateway.service import InferenceService


def routes(service: InferenceService) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])
    for module in (embeddings, audio, models):
        module.add_routes(router, service)
    return router
