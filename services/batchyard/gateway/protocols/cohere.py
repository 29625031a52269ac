"""Cohere's API for embeddings."""

from fastapi import APIRouter

from batchyard.gateway.service import InferenceService


def routes(service: InferenceService) -> APIRouter:
    return APIRouter()
