"""What the process finds of its device as it starts."""

import contextlib
import logging
import math
from collections.abc import Callable

from batchyard.errors import LoadError
from batchyard.policy.residency import Limits
from batchyard.settings import Settings
from batchyard.stage import memory
from batchyard.stage.heartbeat import Roster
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


def cache_limits(settings: Settings) -> Callable[[Roster], Limits]:
    """By default, a model that has the pool to itself may take whatever it can get."""
    alone = shared = Limits(settings.max_models or math.inf, settings.max_memory or math.inf)
    if not settings.max_memory:
        with contextlib.suppress(LoadError):  # there is no GPU, which each load will say
            shared = Limits(alone.models, memory.for_models(loading.choose_device(settings.device, "auto")))
    return lambda roster: shared if roster.is_shared else alone
