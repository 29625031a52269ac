"""`InferenceModel` and `ModelPool`, field by field. The descriptions are what `kubectl explain` prints."""

import difflib
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic.alias_generators import to_camel

from batchyard.errors import SetupError
from batchyard.resources.quantities import Quantity, to_bytes

GROUP = "batchyard.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "InferenceModel"
PLURAL = "inferencemodels"
POOL_KIND = "ModelPool"
POOL_PLURAL = "modelpools"

NAME_PATTERN = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"
NAME_LENGTH = 63 - len("-postprocess")
NAME_RULE = f"must be at most {NAME_LENGTH} lower-case letters, digits and inner dashes"
SECRET_PATTERN = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
SOURCE_PATTERN = (
    r"^(hf://[\w.-]+/[\w.-]+(@[\w./-]+)?|(s3|pvc)://[a-z0-9][-a-z0-9.]*(/.*)?"
    r"|configmap://[a-z0-9][-a-z0-9.]*|file://.+)$"
)
SOURCE_RULE = (
    "must be hf://ORG/NAME[@REF], s3://BUCKET/PATH, pvc://CLAIM/PATH, configmap://NAME or file://PATH"
)
ONNX_RULE = "the onnx engine runs float32 on a CPU, or int8: with a GPU or 16 bits, use engine auto or torch"
INT8_RULE = "precision int8 runs on ONNX Runtime and a CPU: use engine auto or onnx, and no GPU"
RESERVED_VARIABLES = ("BATCHYARD_POOL", "BATCHYARD_TEMPLATE", "BATCHYARD_MONITOR_PORT")
"""A pool's pods are recognised by the first two, and probed on the third."""

Task = Literal[
    "feature-extraction",
    "sentence-similarity",
    "text-classification",
    "token-classification",
    "text-ranking",
    "image-classification",
    "image-feature-extraction",
    "zero-shot-image-classification",
    "object-detection",
    "automatic-speech-recognition",
]
Object = dict[str, JsonValue]
ClassName = Annotated[str, Field(pattern=r"^[A-Za-z_][\w.]*:[A-Za-z_]\w*$")]
Alias = Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.:/-]*$", max_length=253)]

_S = TypeVar("_S", bound="Spec")


class Spec(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, extra="forbid", frozen=True, strict=True, use_attribute_docstrings=True
    )
    rules: ClassVar[dict[str, str]] = {}
    """Messages by CEL rule: the API server's copy of this class's validators."""

    def as_written(self) -> dict[str, Any]:
        """The fields that were given, under their names in YAML."""
        return self.model_dump(by_alias=True, exclude_unset=True)

    @model_validator(mode="before")
    @classmethod
    def _check_field_names(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = [str(field.alias) for field in cls.model_fields.values()]
        for key in data:
            if key not in known:
                close = difflib.get_close_matches(str(key), known, n=1)
                hint = f"did you mean {close[0]!r}?" if close else f"the fields are {', '.join(known)}"
                raise ValueError(f"unknown field {key!r}: {hint}")
        return {key: value for key, value in data.items() if value is not None}  # as the API server does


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

    @property
    def has_gpu(self) -> bool:
        """By `gpus`, or by a limit of its own, as a slice of a GPU is asked for."""
        limits = self.resources.limits.items()
        return bool(self.gpus) or any(
            name.startswith(("nvidia.com/gpu", "nvidia.com/mig-")) and n not in (0, "0") for name, n in limits
        )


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
    """An image built FROM Batchyard's, for CUDA or extra packages."""
    env: list[Variable] = []
    """Environment variables of all the pool's containers, as in a pod spec."""
    env_from: list[Object] = []
    """Secrets and ConfigMaps whose keys become variables of all the pool's containers, as in a pod spec."""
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

    def over(self, defaults: "PoolSpec") -> "PoolSpec":
        """This spec with the fields that it leaves out taken from `defaults`, and their `env` first."""
        base, own = defaults.as_written(), self.as_written()
        merged = base | own | {"image": self.image or defaults.image}
        for name in ("env", "envFrom"):
            merged[name] = base.get(name, []) + own.get(name, [])
        for name in ("podLabels", "podAnnotations", "cache", "sharedMemory", "downloads"):
            merged[name] = base.get(name, {}) | own.get(name, {})
        for stage in ("preprocess", "infer", "postprocess"):
            merged[stage] = _stage_over(own.get(stage, {}), base.get(stage, {}))
        return PoolSpec.model_validate(merged)

    def settings(self, stage: str) -> dict[str, str]:
        """The limits that this spec gives a stage's processes, as variables."""
        sizes = {"SHM_SIZE": self.shared_memory.size, "MAX_DOWNLOADS": self.downloads.max_size}
        if stage == "infer":
            sizes |= {"MAX_MODELS": self.cache.max_models, "MAX_MEMORY": self.cache.max_memory}
        return {f"BATCHYARD_{name}": str(to_bytes(size)) for name, size in sizes.items() if size}


class Batching(Spec):
    max_size: int = Field(32, ge=1, le=1024)
    """The most items in one batch."""
    max_wait_milliseconds: int = Field(0, ge=0, le=60_000)
    """How long a batch that is not full may wait for more items."""
    fixed_size: bool = False
    """Pads every batch to maxSize, for a model that takes one shape only."""


class Custom(Spec):
    model: ClassName
    """module:Class of a batchyard.Model, in the source folder or importable in the image."""
    processor: ClassName | None = None
    """module:Class of a batchyard.Processor, found in the same way. Without one, callers send tensors."""
    options: Object = {}
    """Given to both classes as context.options. Callers cannot set these."""


class ModelSpec(Spec):
    source: str = Field(max_length=1024)
    """hf://ORG/NAME[@REF], s3://BUCKET/PATH, pvc://CLAIM/PATH, configmap://NAME or file://PATH."""
    revision: str = ""
    """Any text. Changing it reads the source again."""
    task: Task | None = None
    """Hugging Face's name for the task. Detected from the checkpoint if left out."""
    aliases: list[Alias] = []
    """Other names that callers may use."""
    parameters: Object = {}
    """Defaults for each request's parameters, which callers may override."""
    trust_remote_code: bool = False
    """Lets a checkpoint run the Python code that comes with it, with all the rights of the pool's pods."""
    engine: Literal["auto", "torch", "compile", "onnx"] = "auto"
    """auto answers from torch at once, and on a CPU moves to ONNX Runtime if that is faster."""
    precision: Literal["auto", "float32", "float16", "bfloat16", "int8"] = "auto"
    """auto is float16 on CUDA, and float32 elsewhere. int8 is for a CPU, and is less exact."""
    batching: Batching = Batching()
    """How items are put together."""
    timeout_seconds: int = Field(120, ge=1, le=86_400)
    """The limit for a whole request, cold start included."""
    max_queued: int | None = Field(None, ge=1, le=1_000_000_000)
    """The most items admitted and not yet answered. Beyond it, callers get a 429. By default, 10000."""
    pinned: bool = False
    """Loads the model at the start and never evicts it. One with a pool of its own always is."""
    api_keys_secret: str | None = Field(None, pattern=SECRET_PATTERN, max_length=253)
    """A Secret, each of whose values is a key for this model. Missing or empty, it closes the model."""
    custom: Custom | None = None
    """Your own classes, in place of a built-in task."""
    pool: str | None = Field(None, pattern=NAME_PATTERN, max_length=NAME_LENGTH)
    """The ModelPool whose pods this model shares with others."""
    dedicated_pool: PoolSpec = PoolSpec()
    """The model's own pods, if it names no pool. The chart's values give the defaults."""

    rules: ClassVar[dict[str, str]] = {
        "!has(self.custom) || ((!has(self.engine) || self.engine == 'auto')"
        " && (!has(self.precision) || self.precision == 'auto'))": (
            "engine and precision apply to built-in tasks: a custom model chooses its own"
        ),
        "self.?engine.orValue('auto') != 'onnx' ||"
        " (!(self.?precision.orValue('auto') in ['float16', 'bfloat16'])"
        " && self.?dedicatedPool.?infer.?gpus.orValue(0) == 0)": ONNX_RULE,
        "self.?precision.orValue('auto') != 'int8' || (self.?engine.orValue('auto') in ['auto', 'onnx']"
        " && self.?dedicatedPool.?infer.?gpus.orValue(0) == 0)": INT8_RULE,
        "!has(self.pool) || !has(self.dedicatedPool)": "give either pool or dedicatedPool, not both",
    }

    @field_validator("source")
    @classmethod
    def _check_source(cls, source: str) -> str:
        if not re.fullmatch(SOURCE_PATTERN, source, re.ASCII):
            raise ValueError(SOURCE_RULE)
        return source

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        on_custom, on_onnx, on_int8, on_pools = self.rules.values()
        if self.pool and "dedicated_pool" in self.model_fields_set:
            raise ValueError(on_pools)
        if self.custom and (self.engine, self.precision) != ("auto", "auto"):
            raise ValueError(on_custom)
        gpus = self.dedicated_pool.infer.gpus
        if self.engine == "onnx" and (self.precision in ("float16", "bfloat16") or gpus):
            raise ValueError(on_onnx)
        if self.precision == "int8" and (self.engine not in ("auto", "onnx") or gpus):
            raise ValueError(on_int8)
        return self

    def misfit(self, pool: PoolSpec) -> str | None:
        """Why it cannot run in the pool. The API server sees neither the chart's defaults nor a ModelPool."""
        if not (self.needs_onnx and pool.infer.has_gpu):
            return None
        return f"spec.precision: {INT8_RULE}" if self.precision == "int8" else f"spec.engine: {ONNX_RULE}"

    @property
    def needs_onnx(self) -> bool:
        return self.engine == "onnx" or self.precision == "int8"

    @property
    def claim(self) -> str | None:
        """The PersistentVolumeClaim that holds the source, if one does."""
        return claim_of(self.source)

    @property
    def config_map(self) -> str | None:
        """The ConfigMap that holds the source, if one does."""
        return self.source.split("/")[2] if self.source.startswith("configmap://") else None


def claim_of(source: str) -> str | None:
    return source.split("/")[2] if source.startswith("pvc://") else None


def parse_model(name: object, spec: object) -> ModelSpec:
    """Checks one resource, or raises a SetupError that names each field at fault."""
    _check_name(name)
    return _parse(ModelSpec, spec, "spec")


def parse_model_pool(name: object, spec: object) -> PoolSpec:
    """Checks a `ModelPool` in the same way. It needs no spec."""
    _check_name(name)
    return _parse(PoolSpec, {} if spec is None else spec, "spec")


def parse_pool(spec: object) -> PoolSpec:
    """Checks a pool's spec alone, in the same way."""
    return _parse(PoolSpec, spec, "pool")


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name) or len(name) > NAME_LENGTH:
        raise SetupError(f"metadata.name {NAME_RULE}" if name else "metadata.name is required")


def _parse(kind: type[_S], data: object, root: str) -> _S:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        raise SetupError("; ".join(_describe_fault(root, fault) for fault in error.errors())) from None


def _describe_fault(root: str, fault: Mapping[str, Any]) -> str:
    message = "must be a mapping" if fault["type"] == "model_type" else fault["msg"]
    if fault["type"] == "string_pattern_mismatch" and fault["loc"][0] == "custom":
        message = "must be module:Class, such as model:Scale for the class Scale in model.py"
    elif fault["type"] == "string_type" and isinstance(fault["input"], int | float):
        message += ": put it in quotes"
    return f"{'.'.join(map(str, (root, *fault['loc'])))}: {message.removeprefix('Value error, ')}"


def _stage_over(own: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    merged = base | own
    if merged.get("minReplicas", 1) > merged.get("maxReplicas", float("inf")):
        # One bound is the resource's and the other a default, which gives way.
        merged["minReplicas"] = merged["maxReplicas"] = own.get("minReplicas") or own["maxReplicas"]
    return merged
