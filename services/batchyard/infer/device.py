"""What the process finds of its device as it starts."""

import contextlib
import logging
import math
from collections.abc import Callable

from batchyard.errors import LoadError
from batchyard.policy.cache_policy import CacheLimits
from batchyard.settings import Settings
from batchyard.stage.heartbeat import PoolRevisions
from batchyard.stage.models import memory
from batchyard.tasks import loading

log = logging.getLogger(__name__)


def why_no_gpu(settings: Settings) -> str | None:
    """Found out at the start, since a pool may have nothing to load for a long while."""
    try:
        if settings.device == "cuda":
            loading.choose_device(settings.device, "auto")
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
        device = None if settings.max_memory else loading.choose_device(settings.device, "auto")
    except LoadError:  # there is no GPU, which each load will say
        device = None

    def limits(roster: PoolRevisions) -> CacheLimits:
        if device and roster.is_shared:
            with contextlib.suppress(RuntimeError):  # the GPU has failed, and the next call ends the process
                return CacheLimits(stated.models, memory.for_models(device))
        return stated

    return limits
