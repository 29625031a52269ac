"""The HTTP API of text-embeddings-inference."""

from fastapi import APIRouter

from batchyard.gateway.service import InferenceService


def routes(service: InferenceService) -> APIRouter:
    return APIRouter()
