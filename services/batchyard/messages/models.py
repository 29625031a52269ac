"""The entries of the registry, which says what is served and from which revision."""

from typing import Any, Self

from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import replace

from batchyard.messages.queues import Priority
from batchyard.messages.rollouts import Example, RolloutPhase, RolloutPolicy

TABULAR, TENSOR = FILE_TASKS = "tabular", "tensor"
"""The tasks of a model that is one file, such as a scikit-learn estimator or an ONNX graph."""


class CustomCode(Struct, frozen=True):
    """The classes that a custom model's author has named, and the options that they are built with.

    If the code has a source of its own, each class is encoded as `<SOURCE>module:Class`. Release 0.1.0
    would ignore a new field and import from the weights' folder, whereas it fails to import such a name.
    """

    model: str
    processor: str
    """The processor's class, or an empty string for a model that takes and returns raw tensors."""
    options: dict[str, Any]

    @classmethod
    def of(cls, model: str, processor: str | None, options: dict[str, Any], source: str | None) -> Self:
        prefix = f"<{source}>" if source else ""
        return cls(prefix + model, prefix + processor if processor else "", options)

    @property
    def source(self) -> str | None:
        """Where the code is, or None if it is in the revision's own source."""
        return self.model.rpartition(">")[0].removeprefix("<") or None

    @property
    def model_class(self) -> str:
        return self.model.rpartition(">")[2]

    @property
    def processor_class(self) -> str:
        return self.processor.rpartition(">")[2]


class Revision(Struct, frozen=True, tag="revision.1"):
    """Everything that the stages need to run one version of a model. A revision never changes."""

    id: str
    model: str
    pool: str
    source: str
    task: str | None
    """The task that the spec names, or else the one of `FILE_TASKS` that the source turned out to have."""
    engine: str
    precision: str
    max_batch: int
    custom: CustomCode | None
    max_wait: float = 0
    """How many seconds a batch may wait to fill."""
    fixed_size: bool = False
    trust_remote_code: bool = False
    # A field that is unset is not encoded, so it leaves the id of an older revision as it was.
    prompts: dict[str, str] | UnsetType = UNSET
    code_source: str | UnsetType = UNSET
    """The other repository from which a trusted checkpoint takes its code, fixed to a commit."""
    base: str | UnsetType = UNSET
    """The source of the checkpoint that a fine-tune was made from, fixed to a version."""

    @property
    def is_file(self) -> bool:
        """Whether the model is one file, which its own library runs."""
        return self.custom is None and self.task in FILE_TASKS

    @property
    def is_raw(self) -> bool:
        """Whether the model takes and returns typed tensors: it is a file, or has no processor."""
        return self.is_file or (self.custom is not None and not self.custom.processor)

    @property
    def custom_source(self) -> str | None:
        """Where the code is, or None if it is in the revision's own source."""
        return self.custom.source if self.custom else self.code_source or None

    @property
    def sources(self) -> list[str]:
        """The source, and those of the code and of the base if it has them."""
        return [each for each in (self.source, self.custom_source, self.base) if each]

    @property
    def config_maps(self) -> list[str]:
        """The resolved ConfigMaps whose files must be published with this revision."""
        return [split_config_map(each)[0] for each in self.sources if each.startswith("configmap://")]


def split_config_map(source: str) -> tuple[str, str]:
    """Split a `configmap://` source into the whole ConfigMap, and the one key that it names, if any."""
    name, _, key = source.removeprefix("configmap://").partition("/")
    return f"configmap://{name}", key


class SourceResolution(Struct, frozen=True, omit_defaults=True):
    """What a pool found when it resolved a draft's source, or the reason why it cannot be served."""

    source: str = ""
    """The source, fixed to the commit or digest that was found."""
    task: str | None = None
    embeds: tuple[str, ...] = ()
    """The kinds of input that the model turns into vectors: `text`, `image`, both or neither."""
    error: str | None = None
    """Why the source could not be resolved. If it is only unavailable, `source` is its last known version."""
    custom_source: str | None = None
    """The code's own source, fixed in the same way."""
    base: str | None = None
    """A fine-tune's base, fixed in the same way."""


class Quota(Struct, frozen=True, omit_defaults=True):
    """What one API key may ask of one model, through all gateways together."""

    inputs_per_second: float | None = None
    max_queued: int | None = None
    priority: Priority | None = None
    """The highest priority at which the key's requests run, or None to apply the usual rule."""
    weight: float = 1
    """The key's share of the model's time while other keys wait too, in proportion to their weights."""


def revision_name(revision: Revision, parameters_id: str) -> str:
    """Name what gives an answer: the revision, and the default parameters if the model has any."""
    return f"{revision.id}-{parameters_id}" if parameters_id else revision.id


class RolloutCandidate(Struct, frozen=True, omit_defaults=True):
    """An update that the gateways test before it takes over. `messages.rollouts` has the whole exchange."""

    id: str
    """The key of its evidence in Redis."""
    phase: RolloutPhase
    revision: Revision
    """After an edit of the parameters alone, this is the serving revision."""
    parameters: dict[str, Any] = field(default_factory=dict)
    parameters_id: str = ""
    task: str | None = None
    embeds: tuple[str, ...] = ()
    policy: RolloutPolicy = RolloutPolicy()
    examples: tuple[Example, ...] = ()
    """The declared examples. They are published only while they are to be run."""

    @property
    def name(self) -> str:
        return revision_name(self.revision, self.parameters_id)


class ServedModel(Struct, frozen=True, tag="model.1", omit_defaults=True):
    """One model's entry in the registry.

    Requests go to `revision`. While there is none, they wait for one, or fail with `error` if that is set.
    """

    name: str
    aliases: list[str]
    pool: str
    parameters: dict[str, Any]
    timeout: float
    revision: Revision | None
    error: str | None = None
    """Why the latest spec is not being served, or None."""
    pinned: bool = False
    """Whether the model is loaded at once and never evicted."""
    task: str | None = None
    embeds: tuple[str, ...] = ()
    draft: Revision | None = None
    """A revision whose source the pool is asked to resolve."""
    successor: Revision | None = None
    """A revision that the pool is asked to load. It replaces `revision` once it has passed its tests."""
    max_queued: int | None = None
    """The most items that may be queued, or None to use the gateway's default."""
    keys: tuple[str, ...] | None = None
    """The digests of the model's own API keys.

    The value is None if the model names no Secret, and empty if that Secret is missing or empty.
    """
    key_names: dict[str, str] = field(default_factory=dict)
    """The name of each of `keys` in its Secret, by digest."""
    quotas: dict[str, Quota] = field(default_factory=dict)
    """The quota of each key, by name. The entry `*` applies to each key that has none of its own."""
    parameters_id: str = ""
    """A digest of `parameters`, or "" if there are none."""
    candidate: RolloutCandidate | None = None

    @property
    def revision_name(self) -> str | None:
        """The value of the header `Batchyard-Revision`, or None while nothing serves."""
        return revision_name(self.revision, self.parameters_id) if self.revision else None

    def as_candidate(self) -> Self:
        """Return the model as it would be after the promotion of its candidate."""
        new = self.candidate
        assert new
        return replace(
            self,
            revision=new.revision,
            pool=new.revision.pool,
            parameters=new.parameters,
            parameters_id=new.parameters_id,
            task=new.task,
            embeds=new.embeds,
            error=None,
            successor=None,
            candidate=None,
        )

    @property
    def is_custom(self) -> bool:
        return self.revision is not None and self.revision.custom is not None

    @property
    def is_file(self) -> bool:
        return self.revision is not None and self.revision.is_file

    @property
    def is_raw(self) -> bool:
        return self.revision is not None and self.revision.is_raw

    @property
    def revisions(self) -> list[Revision]:
        return [each for each in (self.revision, self.draft, self.successor) if each]
