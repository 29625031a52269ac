"""Runs in-flight requests under the circuit breakers, and tells them when the registry changes."""

from collections.abc import Callable

from batchyard.gateway.dispatch.breakers import CircuitBreakers
from batchyard.gateway.dispatch.inflight import DispatchServices, InflightRequest
from batchyard.gateway.requests import InferenceResult
from batchyard.messages import FatalCall
from batchyard.registry.naming import RegistrySnapshot


class RequestRunner:
    """Knows every request that the gateway has in flight, whether a caller's or its own."""

    def __init__(self, services: DispatchServices, breakers: CircuitBreakers) -> None:
        self.services, self.breakers = services, breakers
        self._inflight: set[InflightRequest] = set()

    async def run(
        self, inflight: InflightRequest, on_fatal_call: Callable[[FatalCall], None] | None = None
    ) -> InferenceResult:
        """Return a request's answers. `on_fatal_call` is told of the deaths that a candidate's causes."""
        self._inflight.add(inflight)
        try:
            return await self.breakers.guard(inflight, on_fatal_call)
        finally:
            self._inflight.remove(inflight)

    def on_registry_change(self, registry: RegistrySnapshot) -> None:
        """Wake the requests whose model or candidate may be gone, so that they end at once."""
        loadable = {
            each.id for model in registry.models for each in (model.revision, model.successor) if each
        }
        for id in self.services.block_planners.keys() - loadable:
            del self.services.block_planners[id]
        for inflight in self._inflight:
            if inflight.candidate or (inflight.sent_to and inflight.sent_to.name not in registry):
                inflight.wake()
