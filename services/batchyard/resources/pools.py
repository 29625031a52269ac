"""The spec of a `ModelPool`. The fields' docstrings are what `kubectl explain` prints."""

# pydantic copies each default, and ruff cannot see from here that `Spec` is one of its models.
# ruff: noqa: RUF012

import json
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from batchyard.resources.base import Object, Spec
from batchyard.resources.quantities import Quantity, to_bytes
from batchyard.resources.requirements import Requirement
from batchyard.resources.volumes import check_mounts, check_volumes, mount_path, pvc_of_volume

RESERVED_VARIABLES = ("BATCHYARD_POOL", "BATCHYARD_TEMPLATE", "BATCHYARD_MONITOR_PORT")
"""A pool's pods are recognised by the first two, and probed on the third."""

_GPU_RESOURCES = ("nvidia.com/gpu", "nvidia.com/mig-")
_AFFINITIES = ("nodeAffinity", "podAffinity", "podAntiAffinity")


class Variable(Spec):
    name: str = Field(pattern=r"^[-._a-zA-Z][-._a-zA-Z0-9]*$")
    """The variable's name."""
    value: str = Field("", pattern=r"^[^\x00]*$")
    """Its value."""
    value_from: Object | None = None
    """In place of a value: a secretKeyRef, configMapKeyRef or the like, as in a pod spec."""

    rules: ClassVar[dict[str, str]] = {
        f"!(self.name in {list(RESERVED_VARIABLES)})": f"Batchyard sets {', '.join(RESERVED_VARIABLES)}"
    }

    @model_validator(mode="after")
    def _check_reserved(self) -> Self:
        if self.name in RESERVED_VARIABLES:
            raise ValueError(*self.rules.values())
        return self


class Resources(Spec):
    requests: Object = {}
    """What the container is sure to get, as in a pod spec."""
    limits: Object = {}
    """The most that it may use, as in a pod spec."""


class WorkerSpec(Spec):
    min_replicas: int = Field(1, ge=0)
    """The fewest workers. With 0 there are none while the pool is idle, and a request brings them back."""
    max_replicas: int = Field(4, ge=1)
    """The most workers. Left out, it is never below minReplicas."""
    target_requests: int = Field(32, ge=1)
    """A worker is added for each this many items that wait for the stage or are in it."""
    resources: Resources = Resources()
    """Requests and limits of each worker's container."""

    rules: ClassVar[dict[str, str]] = {
        "!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas": (
            "minReplicas must not exceed maxReplicas"
        )
    }

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if "max_replicas" in self.model_fields_set and self.min_replicas > self.max_replicas:
            raise ValueError(*self.rules.values())
        return self


class InferSpec(WorkerSpec):
    min_replicas: int = Field(1, ge=0)
    """The fewest infer pods. With 0 there is none while the pool is idle, and a request brings it back."""
    max_replicas: int = Field(1, ge=1)
    """The most infer pods. Left out, it is never below minReplicas."""
    target_requests: int = Field(64, ge=1)
    """A pod is added for each this many items that wait for the stage or are in it."""
    gpus: int = Field(0, ge=0, le=1)
    """1 asks for an nvidia.com/gpu, and the model then refuses to run without one."""
    resources: Resources = Resources()
    """Requests and limits of the infer container. Its threads follow the CPU limit."""
    node_selector: dict[str, str] = {}
    """Labels of the nodes that the pool's pods may run on."""
    tolerations: list[Object] = []
    """Tolerations of all the pool's pods."""
    runtime_class_name: str = ""
    """The infer pod's RuntimeClass, where the GPU needs one."""
    image: str = ""
    """The image of the infer pods alone, so that the workers need not pull a CUDA image."""
    affinity: Object = {}
    """The affinity of the infer pods, as in a pod spec. It is added to Batchyard's own."""
    topology_spread_constraints: list[Object] = []
    """How the infer pods spread, as in a pod spec. One without a labelSelector counts this pool's."""

    @field_validator("affinity")
    @classmethod
    def _check_affinity(cls, affinity: Object) -> Object:
        for kind, rules in affinity.items():
            if kind not in _AFFINITIES or not isinstance(rules, dict | None):
                raise ValueError(f"{kind!r} must be a mapping named one of {', '.join(_AFFINITIES)}")
        return affinity

    @property
    def has_gpu(self) -> bool:
        """Whether the pod gets a GPU, through `gpus` or through a resource limit such as a MIG slice."""
        limited = (name for name, count in self.resources.limits.items() if count not in (0, "0"))
        return bool(self.gpus) or any(name.startswith(_GPU_RESOURCES) for name in limited)


class CacheSpec(Spec):
    max_models: int | None = Field(None, ge=1)
    """The most models that an infer pod holds. By default, any number."""
    max_memory: Quantity | None = None
    """The most memory that their weights take on its device, such as 8Gi. By default, 70% of it."""


class SharedMemorySpec(Spec):
    size: Quantity | None = None
    """The most that tensors take on one node while they wait for a stage. By default, 1Gi."""


class DownloadsSpec(Spec):
    claim_name: str = ""
    """A PersistentVolumeClaim that keeps downloads and built engines across pods."""
    max_size: Quantity | None = None
    """The most that they take. Those not in use are deleted, least recently used first."""


class PoolSpec(Spec):
    image: str = ""
    """An image built FROM Batchyard's, for CUDA or for system libraries."""
    packages: list[Requirement] = []
    """pip requirements, such as emoji==2.14.0, that the pool's stages install. They need no image build."""
    env: list[Variable] = []
    """Environment variables of all the pool's containers, as in a pod spec."""
    env_from: list[Object] = []
    """Secrets and ConfigMaps whose keys become variables of all the pool's containers, as in a pod spec."""
    volumes: list[Object] = []
    """More volumes of all the pool's pods, as in a pod spec."""
    volume_mounts: list[Object] = []
    """Where all the pool's containers mount those volumes, as in a pod spec."""
    service_account_name: str = ""
    """The ServiceAccount of the pool's pods, for a cloud's workload identity."""
    pod_labels: dict[str, str] = {}
    """Labels of the pool's pods."""
    pod_annotations: dict[str, str] = {}
    """Annotations of the pool's pods."""
    priority_class_name: str = ""
    """The PriorityClass of the pool's pods."""
    cache: CacheSpec = CacheSpec()
    """How many models each infer pod keeps loaded."""
    shared_memory: SharedMemorySpec = SharedMemorySpec()
    """Where tensors cross between stages."""
    downloads: DownloadsSpec = DownloadsSpec()
    """Where sources and built engines are kept."""
    idle_seconds: int = Field(300, ge=0)
    """How long a stage must need fewer replicas before it loses them."""
    autoscaling: Literal["builtin", "external"] = "builtin"
    """With external, the operator never writes replicas, and leaves them to an HPA or KEDA."""
    preprocess: WorkerSpec = WorkerSpec()
    """The workers that turn requests into tensors."""
    infer: InferSpec = InferSpec()
    """The pod that holds the weights and runs batches."""
    postprocess: WorkerSpec = WorkerSpec()
    """The workers that turn tensors into answers."""

    @field_validator("volumes")
    @classmethod
    def _check_volumes(cls, volumes: list[Object]) -> list[Object]:
        return check_volumes(volumes)

    @field_validator("volume_mounts")
    @classmethod
    def _check_mounts(cls, mounts: list[Object], info: ValidationInfo) -> list[Object]:
        # The volumes are missing from the data if they are invalid, and then have an error of their own.
        return check_mounts(mounts, info.data["volumes"]) if "volumes" in info.data else mounts

    @property
    def pvcs(self) -> frozenset[str]:
        """The PVCs that this spec names, for downloads or as volumes."""
        return frozenset(filter(None, (self.downloads.claim_name, *map(pvc_of_volume, self.volumes))))

    def image_of(self, stage: str) -> str:
        return (self.infer.image if stage == "infer" else "") or self.image

    def stage(self, name: str) -> WorkerSpec:
        return {"preprocess": self.preprocess, "infer": self.infer, "postprocess": self.postprocess}[name]

    def with_defaults(self, defaults: "PoolSpec") -> "PoolSpec":
        """Return this spec with its missing fields taken from `defaults`, whose `env` comes first."""
        base, own = defaults.as_written(), self.as_written()
        merged = base | own | {"image": self.image or defaults.image}
        for name in ("env", "envFrom"):
            merged[name] = base.get(name, []) + own.get(name, [])
        for name in ("podLabels", "podAnnotations", "cache", "sharedMemory", "downloads"):
            merged[name] = base.get(name, {}) | own.get(name, {})
        if self.image:  # The pool's own image may hold code that infer needs.
            base.get("infer", {}).pop("image", None)
        for stage in ("preprocess", "infer", "postprocess"):
            merged[stage] = _stage_with_defaults(own.get(stage, {}), base.get(stage, {}))
        volumes = {each["name"]: each for each in (*defaults.volumes, *self.volumes)}
        mounts = {mount_path(each): each for each in (*defaults.volume_mounts, *self.volume_mounts)}
        merged |= {"volumes": list(volumes.values()), "volumeMounts": list(mounts.values())}
        return PoolSpec.model_validate(merged)

    def settings(self, stage: str) -> dict[str, str]:
        """Return what this spec sets for a stage's processes, as environment variables."""
        sizes = {"SHM_SIZE": self.shared_memory.size, "MAX_DOWNLOADS": self.downloads.max_size}
        if stage == "infer":
            sizes |= {"MAX_MODELS": self.cache.max_models, "MAX_MEMORY": self.cache.max_memory}
        limits = {f"BATCHYARD_{name}": str(to_bytes(size)) for name, size in sizes.items() if size}
        return limits | ({"BATCHYARD_PACKAGES": json.dumps(self.packages)} if self.packages else {})


def _stage_with_defaults(own: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    merged = base | own
    if merged.get("minReplicas", 1) > merged.get("maxReplicas", float("inf")):
        # One bound is the resource's own and the other is a default, so the default gives way.
        merged["minReplicas"] = merged["maxReplicas"] = own.get("minReplicas") or own["maxReplicas"]
    return merged
