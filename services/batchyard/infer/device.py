"""Checks the infer process's device, and works out how much of its memory the model cache may use."""

import contextlib
import logging
import math
from collections.abc import Callable

from batchyard.engines.device_choice import choose_device
from batchyard.errors import LoadError
from batchyard.policy.cache_entries import CacheLimits
from batchyard.settings import Settings
from batchyard.stage.models import memory
from batchyard.stage.state import PoolRevisions

log = logging.getLogger(__name__)


def why_no_gpu(settings: Settings) -> str | None:
    """Return why the process lacks the GPU that it was told to use, or None.

    This is checked at the start, because a pool may have nothing to load for a long time.
    """
    try:
        if settings.device == "cuda":
            choose_device(settings.device, "auto")
    except LoadError as error:
        log.error("%s, so no model will be loaded", error)
        return str(error)
    return None


def cache_limits(settings: Settings) -> Callable[[PoolRevisions], CacheLimits]:
    """Return a function that gives the cache's limits at each heartbeat.

    By default, a model that has the pool to itself may take whatever it can get. Models that share a pool get
    a share of the device, which is measured each time, since other pools may be using the same GPU.
    """
    stated = CacheLimits(settings.max_models or math.inf, settings.max_memory or math.inf)
    try:
        device = None if settings.max_memory else choose_device(settings.device, "auto")
    except LoadError:  # There is no GPU, which each load will report.
        device = None

    def limits(revisions: PoolRevisions) -> CacheLimits:
        if device and revisions.has_several_models:
            # A RuntimeError means that the GPU has failed. The next model call will end the process.
            with contextlib.suppress(RuntimeError):
                return CacheLimits(stated.models, memory.for_models(device))
        return stated

    return limits
