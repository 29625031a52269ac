"""The spec of an `InferenceModel`. The fields' docstrings are what `kubectl explain` prints."""

# pydantic copies each default, and ruff cannot see from here that `Spec` is one of its models.
# ruff: noqa: RUF012

import re
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from batchyard.resources.base import NAME_LENGTH, NAME_PATTERN, Object, Spec
from batchyard.resources.pools import PoolSpec
from batchyard.resources.quotas import Quotas
from batchyard.resources.rollouts import MAX_EXAMPLES, ExampleSpec, RolloutSpec
from batchyard.tasks.catalog import TASKS

SECRET_PATTERN = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
SOURCE_PATTERN = (
    r"^(hf://[\w.-]+/[\w.-]+(/[^@]*)?(@[\w./-]+)?"
    r"|((s3|az|pvc)://[a-z0-9][-a-z0-9.]*|gs://[a-z0-9][-a-z0-9._]*)(/.*)?"
    r"|oci://[\w.-]+(:\d+)?(/[a-z0-9][-a-z0-9._]*)+(:\w[\w.-]*|(:\w[\w.-]*)?@sha256:[0-9a-f]{64})(/.*)?"
    r"|configmap://[a-z0-9][-a-z0-9.]*(/[\w.-]+)?|file://.+)$"
)
SOURCE_RULE = (
    "must be hf://ORG/NAME[/PATH][@REF], s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH,"
    " oci://REGISTRY/NAME:TAG, pvc://CLAIM/PATH, configmap://NAME or file://PATH"
)
ONNX_RULE = "the onnx engine runs float32 on a CPU, or int8: with a GPU or 16 bits, use engine auto or torch"
INT8_RULE = "precision int8 runs on ONNX Runtime and a CPU: use engine auto or onnx, and no GPU"
CUSTOM_RULE = "engine and precision apply to built-in tasks: a custom model chooses its own"
PROMPTS_RULE = "prompts apply to built-in tasks: give a custom model its prompts in custom.options"
BASE_RULE = "base applies to built-in tasks: leave it out of a custom model"
BASE_SOURCE_RULE = "a base cannot be in a ConfigMap, which holds 1 MiB at most"
POOL_RULE = "give either pool or dedicatedPool, not both"

if TYPE_CHECKING:
    TaskName = str
else:
    TaskName = Literal[tuple(TASKS)]
ClassName = Annotated[str, Field(pattern=r"^[A-Za-z_][\w.]*:[A-Za-z_]\w*$")]
Alias = Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.:/-]*$", max_length=253)]


def _check_source(source: str) -> str:
    if not re.fullmatch(SOURCE_PATTERN, source, re.ASCII):
        raise ValueError(SOURCE_RULE)
    return source


Source = Annotated[str, Field(max_length=1024), AfterValidator(_check_source)]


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
    source: Source | None = None
    """Where the code is, in any form that spec.source takes. Without it, the code is in spec.source."""


class ModelSpec(Spec):
    source: Source
    """A folder or one file: hf://ORG/NAME[/PATH][@REF], s3://BUCKET/PATH, gs://BUCKET/PATH,
    az://CONTAINER/PATH, oci://REGISTRY/NAME:TAG, pvc://CLAIM/PATH, configmap://NAME or file://PATH.
    """
    base: Source | None = None
    """The checkpoint that this model is a fine-tune of, which it then shares with the pool's other
    fine-tunes. By default, a PEFT adapter's base is the hub id in its adapter_config.json.
    """
    revision: str = ""
    """Any text. Changing it reads the source again."""
    task: TaskName | None = None
    """Hugging Face's name for the task. Detected from the checkpoint if left out."""
    aliases: list[Alias] = []
    """Other names that callers may use."""
    parameters: Object = {}
    """Defaults for each request's parameters, which callers may override."""
    prompts: dict[str, str] = {}
    """Texts to put before an input, by name, beside the checkpoint's own. prompt_name chooses one."""
    trust_remote_code: bool = False
    """Lets a checkpoint run the Python code that comes with it, with all the rights of the pool's pods."""
    engine: Literal["auto", "torch", "compile", "onnx"] = "auto"
    """auto answers from torch at once, and on a CPU moves to ONNX Runtime or OpenVINO if that is faster."""
    precision: Literal["auto", "float32", "float16", "bfloat16", "int8"] = "auto"
    """On a GPU, auto is float16, or bfloat16 (float32 on a card without it) when the sample inputs'
    activations are too large. On a CPU, auto is float32. int8 is for a CPU, and is less exact.
    """
    batching: Batching = Batching()
    """How items are put together."""
    timeout_seconds: int = Field(120, ge=1, le=86_400)
    """The limit for a whole request, cold start included."""
    max_queued: int | None = Field(None, ge=1, le=1_000_000_000)
    """The most items of one key that are admitted and not yet answered. Callers without a key count as one.
    Beyond it, they get a 429. By default, 10000.
    """
    pinned: bool = False
    """Loads the model at the start and never evicts it. One with a pool of its own always is."""
    api_keys_secret: str | None = Field(None, pattern=SECRET_PATTERN, max_length=253)
    """A Secret, each of whose values is a key for this model. Missing or empty, it closes the model."""
    quotas: Quotas = {}
    """Limits for each key, by its name in its Secret or folder. They hold for all gateways together.
    "*" is for each other key, and for all callers without a key as one. Editing them reloads nothing.
    """
    examples: list[ExampleSpec] = Field([], max_length=MAX_EXAMPLES)
    """Requests that a new revision must answer before it takes over."""
    rollout: RolloutSpec = RolloutSpec()
    """How an update is tested on live traffic before it takes over. Editing this makes no new revision."""
    custom: Custom | None = None
    """Your own classes, in place of a built-in task."""
    pool: str | None = Field(None, pattern=NAME_PATTERN, max_length=NAME_LENGTH)
    """The ModelPool whose pods this model shares with others."""
    dedicated_pool: PoolSpec = PoolSpec()
    """The model's own pods, if it names no pool. The chart's values give the defaults."""

    rules: ClassVar[dict[str, str]] = {
        "!has(self.custom) || ((!has(self.engine) || self.engine == 'auto')"
        " && (!has(self.precision) || self.precision == 'auto'))": CUSTOM_RULE,
        "self.?engine.orValue('auto') != 'onnx' ||"
        " (!(self.?precision.orValue('auto') in ['float16', 'bfloat16'])"
        " && self.?dedicatedPool.?infer.?gpus.orValue(0) == 0)": ONNX_RULE,
        "self.?precision.orValue('auto') != 'int8' || (self.?engine.orValue('auto') in ['auto', 'onnx']"
        " && self.?dedicatedPool.?infer.?gpus.orValue(0) == 0)": INT8_RULE,
        "!has(self.custom) || !has(self.prompts) || size(self.prompts) == 0": PROMPTS_RULE,
        "!has(self.custom) || !has(self.base)": BASE_RULE,
        "!has(self.base) || !self.base.startsWith('configmap://')": BASE_SOURCE_RULE,
        "!has(self.pool) || !has(self.dedicatedPool)": POOL_RULE,
    }

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        if self.pool and "dedicated_pool" in self.model_fields_set:
            raise ValueError(POOL_RULE)
        if self.custom and (self.engine, self.precision) != ("auto", "auto"):
            raise ValueError(CUSTOM_RULE)
        if self.custom and self.prompts:
            raise ValueError(PROMPTS_RULE)
        if self.custom and self.base:
            raise ValueError(BASE_RULE)
        if self.base and config_map_of(self.base):
            raise ValueError(BASE_SOURCE_RULE)
        gpus = self.dedicated_pool.infer.gpus
        if self.engine == "onnx" and (self.precision in ("float16", "bfloat16") or gpus):
            raise ValueError(ONNX_RULE)
        if self.precision == "int8" and (self.engine not in ("auto", "onnx") or gpus):
            raise ValueError(INT8_RULE)
        return self

    def conflict_with(self, pool: PoolSpec) -> str | None:
        """Return why the model cannot run in the pool, or None.

        The API server cannot check this, because it sees neither the chart's defaults nor the ModelPool.
        """
        if not (self.needs_onnx and pool.infer.has_gpu):
            return None
        return f"spec.precision: {INT8_RULE}" if self.precision == "int8" else f"spec.engine: {ONNX_RULE}"

    @property
    def needs_onnx(self) -> bool:
        return self.engine == "onnx" or self.precision == "int8"

    @property
    def custom_source(self) -> str | None:
        return self.custom.source if self.custom else None

    @property
    def pvcs(self) -> list[str]:
        """The PersistentVolumeClaims that hold the source, the code and the base."""
        sources = self.source, self.custom_source, self.base
        return [name for each in sources if each and (name := pvc_of(each))]

    @property
    def config_maps(self) -> list[str]:
        """The ConfigMaps that hold the source and the code."""
        return [name for each in (self.source, self.custom_source) if each and (name := config_map_of(each))]


def pvc_of(source: str) -> str | None:
    """Return the name of the PersistentVolumeClaim that holds a source, if one does."""
    return source.split("/")[2] if source.startswith("pvc://") else None


def config_map_of(source: str) -> str | None:
    """Return the name of the ConfigMap that holds a source, which may be resolved or not yet validated."""
    found = re.match(r"configmap://([a-z0-9][-a-z0-9.]*)", source)
    return found[1] if found else None
