"""What the inference service hands over for dispatch, once it has authorized and admitted a request."""

import asyncio
from typing import Any, NamedTuple

from batchyard.gateway.dispatch.chunks import ChunkBuffer
from batchyard.gateway.models.tenants import Tenant
from batchyard.gateway.requests import Caller, InferenceRequest, RequestOptions
from batchyard.gateway.telemetry.request import RequestTelemetry
from batchyard.messages import ServedModel
from batchyard.policy.admission import AdmissionController


class AdmittedRequest(NamedTuple):
    """A request, who sent it, and where its answers and its facts are collected."""

    request: InferenceRequest
    model_name: str
    """The name or alias as the caller wrote it."""
    model: ServedModel
    """The model as the registry described it at the admission."""
    caller: Caller
    tenant: Tenant
    options: RequestOptions
    admission: AdmissionController
    chunks: ChunkBuffer
    telemetry: RequestTelemetry
    disconnected: asyncio.Future[Any] | None = None
    """A future that is done when the caller has left."""
