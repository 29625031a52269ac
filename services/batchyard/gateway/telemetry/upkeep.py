"""Reacts when models or keys come and go: drops their metrics, and reports the quotas that match no key."""

import asyncio
import logging
from collections.abc import Set

from batchyard.gateway.models.keys import GlobalKeys
from batchyard.gateway.models.registry_cache import RegistryCache
from batchyard.gateway.models.tenants import describe_unmatched_quotas, is_tenant_name
from batchyard.gateway.telemetry.stats import RequestStatsCollector
from batchyard.registry.naming import RegistrySnapshot

log = logging.getLogger(__name__)

CHECK_SECONDS = 1
MAX_WARNINGS = 20
"""The most models that one change warns about, since thousands may share a Secret and its mistake."""


class TelemetryUpkeep:
    """Follows the registry and the global keys on the event loop. While nothing changes, it does no work."""

    def __init__(self, registry: RegistryCache, keys: GlobalKeys, stats: RequestStatsCollector) -> None:
        self._registry, self._keys, self._stats = registry, keys, stats
        self._warnings: dict[str, str] = {}
        """What is wrong with the quotas of each model, as it was last found."""

    async def run(self) -> None:
        metrics = self._stats.metrics
        checked_registry, checked_keys, global_names = None, None, set[str]()
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            registry, keys = self._registry.snapshot, self._keys.names
            if registry and (registry is not checked_registry or keys is not checked_keys):
                checked_registry, checked_keys, global_names = registry, keys, set(keys.values())
                self._stats.flush()  # Counting a buffered request later would bring its series back.
                metrics.retain_models(registry.has_model)
                metrics.usage.recheck_all()
                self._warn_of_unmatched_quotas(registry, global_names)
            if registry:
                # A request that was accepted before its key was withdrawn may have made a series since.
                self._drop_unknown_keys(registry, global_names)
                # Likewise, a shadow copy may end after its model has been removed.
                metrics.rollouts.retain_models(registry.has_model)

    def _drop_unknown_keys(self, registry: RegistrySnapshot, global_names: Set[str]) -> None:
        def exists(model: str, key: str) -> bool:
            is_known = not model or registry.has_model(model)
            return is_known and is_tenant_name(key, registry.key_names_of(model), global_names)

        self._stats.metrics.usage.retain(exists)

    def _warn_of_unmatched_quotas(self, registry: RegistrySnapshot, global_names: Set[str]) -> None:
        before, self._warnings = self._warnings, {}
        for model in registry.models:
            if why := describe_unmatched_quotas(model, registry.key_names_of(model.name), global_names):
                self._warnings[model.name] = why
        new = [name for name, why in self._warnings.items() if before.get(name) != why]
        for name in new[:MAX_WARNINGS]:
            log.warning("%s: %s", name, self._warnings[name])
        if others := new[MAX_WARNINGS:]:
            log.warning("%d more models have a quota that names no key", len(others))
