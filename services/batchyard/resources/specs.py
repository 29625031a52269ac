"""`InferenceModel`, field by field. The descriptions are what `kubectl explain` prints."""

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

GROUP = "batchyard.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "InferenceModel"
PLURAL = "inferencemodels"

NAME_PATTERN = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"
NAME_LENGTH = 63 - len("-postprocess")
NAME_RULE = f"must be at most {NAME_LENGTH} lower-case letters, digits and inner dashes"
SOURCE_PATTERN = r"^(hf://[\w.-]+/[\w.-]+(@[\w./-]+)?|pvc://[a-z0-9][-a-z0-9.]*(/.*)?|file://.+)$"
SOURCE_RULE = "must be hf://ORG/NAME[@REF], pvc://CLAIM/PATH or file://PATH"

Task = Literal["feature-extraction", "image-classification"]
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


class Resources(Spec):
    requests: Object = {}
    """What the container is sure to get, as in a pod spec."""
    limits: Object = {}
    """The most that it may use, as in a pod spec."""


class WorkerSpec(Spec):
    min_replicas: int = Field(1, ge=1)
    """The fewest workers."""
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


class InferSpec(Spec):
    gpus: int = Field(0, ge=0, le=1)
    """1 asks for an nvidia.com/gpu, and the model then refuses to run without one."""
    resources: Resources = Resources()
    """Requests and limits of the infer container. Its threads follow the CPU limit."""
    node_selector: dict[str, str] = {}
    """Labels of the nodes that the infer pod may run on. The workers follow it."""
    tolerations: list[Object] = []
    """Tolerations of all the pool's pods."""
    runtime_class_name: str = ""
    """The infer pod's RuntimeClass, where the GPU needs one."""


class PoolSpec(Spec):
    image: str = ""
    """An image built FROM Batchyard's, for CUDA or extra packages."""
    env: list[Variable] = []
    """Environment variables of all the pool's containers, as in a pod spec."""
    idle_seconds: int = Field(300, ge=0)
    """How long a stage must need fewer workers before it loses them."""
    preprocess: WorkerSpec = WorkerSpec()
    """The workers that turn requests into tensors."""
    infer: InferSpec = InferSpec()
    """The pod that holds the weights and runs batches."""
    postprocess: WorkerSpec = WorkerSpec()
    """The workers that turn tensors into answers."""

    def over(self, defaults: "PoolSpec") -> "PoolSpec":
        """This spec with the fields that it leaves out taken from `defaults`, and their `env` first."""
        base, own = defaults.as_written(), self.as_written()
        merged = (
            base
            | own
            | {"image": self.image or defaults.image, "env": base.get("env", []) + own.get("env", [])}
        )
        for stage in ("preprocess", "infer", "postprocess"):
            merged[stage] = _stage_over(own.get(stage, {}), base.get(stage, {}))
        return PoolSpec.model_validate(merged)


class Batching(Spec):
    max_size: int = Field(32, ge=1, le=1024)
    """The most items in one batch. A batch never waits to fill."""


class Custom(Spec):
    model: ClassName
    """module:Class of a batchyard.Model, in the source folder or importable in the image."""
    processor: ClassName
    """module:Class of a batchyard.Processor, found in the same way."""
    options: Object = {}
    """Given to both classes as context.options. Callers cannot set these."""


class ModelSpec(Spec):
    source: str = Field(max_length=1024)
    """hf://ORG/NAME[@REF], pvc://CLAIM/PATH or file://PATH."""
    revision: str = ""
    """Any text. Changing it reads the source again."""
    task: Task | None = None
    """Hugging Face's name for the task. Detected from the checkpoint if left out."""
    aliases: list[Alias] = []
    """Other names that callers may use."""
    parameters: Object = {}
    """Defaults for each request's parameters, which callers may override."""
    engine: Literal["auto", "torch", "onnx"] = "auto"
    """auto answers from torch at once, and on a CPU moves to ONNX Runtime if that is faster."""
    precision: Literal["auto", "float32", "float16"] = "auto"
    """auto is float16 on CUDA, and float32 elsewhere."""
    batching: Batching = Batching()
    """How items are put together."""
    timeout_seconds: int = Field(120, ge=1, le=86_400)
    """The limit for a whole request, cold start included."""
    custom: Custom | None = None
    """Your own classes, in place of a built-in task."""
    dedicated_pool: PoolSpec = PoolSpec()
    """The model's own pods. The chart's values give the defaults."""

    rules: ClassVar[dict[str, str]] = {
        "!has(self.custom) || ((!has(self.engine) || self.engine == 'auto')"
        " && (!has(self.precision) || self.precision == 'auto'))": (
            "engine and precision apply to built-in tasks: a custom model chooses its own"
        ),
        "!has(self.engine) || self.engine != 'onnx' || ((!has(self.precision) || self.precision != 'float16')"
        " && self.?dedicatedPool.?infer.?gpus.orValue(0) == 0)": (
            "the onnx engine runs float32 on a CPU: with a GPU or float16, use engine auto or torch"
        ),
    }

    @field_validator("source")
    @classmethod
    def _check_source(cls, source: str) -> str:
        if not re.fullmatch(SOURCE_PATTERN, source, re.ASCII):
            raise ValueError(SOURCE_RULE)
        return source

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        on_custom, on_onnx = self.rules.values()
        if self.custom and (self.engine, self.precision) != ("auto", "auto"):
            raise ValueError(on_custom)
        if self.engine == "onnx" and (self.precision == "float16" or self.dedicated_pool.infer.gpus):
            raise ValueError(on_onnx)
        return self

    @property
    def claim(self) -> str | None:
        """The PersistentVolumeClaim that holds the source, if one does."""
        return self.source.split("/")[2] if self.source.startswith("pvc://") else None


def parse_model(name: object, spec: object) -> ModelSpec:
    """Checks one resource, or raises a SetupError that names each field at fault."""
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name) or len(name) > NAME_LENGTH:
        raise SetupError(f"metadata.name {NAME_RULE}" if name else "metadata.name is required")
    return _parse(ModelSpec, spec, "spec")


def parse_pool(spec: object) -> PoolSpec:
    """Checks a pool's spec alone, in the same way."""
    return _parse(PoolSpec, spec, "pool")


def _parse(kind: type[_S], data: object, root: str) -> _S:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        raise SetupError("; ".join(_describe_fault(root, fault) for fault in error.errors())) from None


def _describe_fault(root: str, fault: Mapping[str, Any]) -> str:
    message = "must be a mapping" if fault["type"] == "model_type" else fault["msg"]
    return f"{'.'.join(map(str, (root, *fault['loc'])))}: {message.removeprefix('Value error, ')}"


def _stage_over(own: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    merged = base | own
    if merged.get("minReplicas", 1) > merged.get("maxReplicas", float("inf")):
        # One bound is the resource's and the other a default, which gives way.
        merged["minReplicas"] = merged["maxReplicas"] = own.get("minReplicas") or own["maxReplicas"]
    return merged
