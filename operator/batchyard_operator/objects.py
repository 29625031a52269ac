"""What the operator knows about the cluster's objects, read from their JSON."""

from dataclasses import dataclass
from typing import Any, Self

from batchyard.errors import SetupError
from batchyard.registry.pins import Pin
from batchyard.resources import specs
from batchyard.resources.specs import ModelSpec, PoolSpec

Json = dict[str, Any]

# Readiness is judged by these two, so a pool that changed them would never be Ready.
_RESERVED_ENV = ("BATCHYARD_POOL", "BATCHYARD_TEMPLATE")


@dataclass(frozen=True)
class Resource:
    """An `InferenceModel` as it is stored. Its spec has not been checked."""

    name: str
    uid: str
    generation: int
    created: str
    deleting: bool
    spec: Json
    status: Json

    @classmethod
    def of(cls, body: Json) -> Self:
        metadata = body["metadata"]
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            generation=metadata["generation"],
            created=metadata["creationTimestamp"],
            deleting="deletionTimestamp" in metadata,
            spec=body.get("spec", {}),
            status=body.get("status", {}),
        )

    def stored_pin(self, spec: ModelSpec) -> Pin | None:
        """How this source was resolved before, so that a restart serves the same files."""
        stored = self.status.get("resolved", {})
        same = (stored.get("source"), stored.get("revision")) == (spec.source, spec.revision)
        return Pin(stored["pinned"]) if same and stored.get("pinned") else None

    def parse(self, defaults: PoolSpec) -> ModelSpec:
        """The spec with the chart's defaults in its pool, or a SetupError."""
        pool = specs.parse_model(self.name, self.spec).dedicated_pool.over(defaults)
        for variable in pool.env:
            if variable.name in _RESERVED_ENV:
                raise SetupError(f"spec.dedicatedPool.env: {variable.name} is set by the operator")
        # Checked again, since a default can break a rule: a GPU with the onnx engine, say.
        return specs.parse_model(self.name, self.spec | {"dedicatedPool": pool.as_written()})


@dataclass(frozen=True)
class Deployment:
    name: str
    uid: str
    generation: int
    replicas: int
    model: str | None
    """The `InferenceModel` that controls it, if one does."""

    @classmethod
    def of(cls, body: Json) -> Self:
        metadata = body["metadata"]
        # By name, not by uid: a resource that is deleted and at once made again inherits the old pods.
        models = (
            owner["name"]
            for owner in metadata.get("ownerReferences", [])
            if owner.get("controller")
            and (owner["apiVersion"], owner["kind"]) == (specs.API_VERSION, specs.KIND)
        )
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            generation=metadata["generation"],
            replicas=body["spec"]["replicas"],
            model=next(models, None),
        )
