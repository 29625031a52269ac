"""KServe's v1 protocol."""

from fastapi import APIRouter

from batchyard.gateway.service import InferenceService


def routes(service: InferenceService) -> APIRouter:
    return APIRouter()
