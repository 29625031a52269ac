"""The registry: what is served, and from which revision."""

from typing import Any

from msgspec import Struct


class CustomCode(Struct, frozen=True):
    model: str
    processor: str
    """Empty for a model that takes and returns raw tensors."""
    options: dict[str, Any]


class Revision(Struct, frozen=True, tag="revision.1"):
    """All that the stages need in order to run one version of a model. It never changes."""

    id: str
    model: str
    pool: str
    source: str
    task: str | None
    engine: str
    precision: str
    max_batch: int
    custom: CustomCode | None
    max_wait: float = 0
    """How many seconds a batch may wait to fill."""
    fixed_size: bool = False
    trust_remote_code: bool = False

    @property
    def is_raw(self) -> bool:
        return self.custom is not None and not self.custom.processor


class SourceResolution(Struct, frozen=True, omit_defaults=True):
    """What a pool found at a source: its name fixed to those very files, or why it cannot be served."""

    source: str = ""
    task: str | None = None
    embeds: tuple[str, ...] = ()
    """What it turns into vectors: `text`, `image`, both or neither."""
    error: str | None = None


class ServedModel(Struct, frozen=True, tag="model.1", omit_defaults=True):
    """A registry entry. Requests go to `revision`. While there is none they wait, or get the `error`."""

    name: str
    aliases: list[str]
    pool: str
    parameters: dict[str, Any]
    timeout: float
    revision: Revision | None
    error: str | None = None
    """Why the latest spec is not served."""
    pinned: bool = False
    task: str | None = None
    embeds: tuple[str, ...] = ()
    draft: Revision | None = None
    """A revision whose source its pool is asked to check."""
    successor: Revision | None = None
    """A revision that its pool is asked to load, and that takes over once it has."""
    max_queued: int | None = None
    """None when the spec leaves it to the gateway's default."""
    keys: tuple[str, ...] | None = None
    """The digests of its own keys. None when it names no Secret; empty when that is missing or empty."""

    @property
    def is_custom(self) -> bool:
        return self.revision is not None and self.revision.custom is not None

    @property
    def is_raw(self) -> bool:
        return self.revision is not None and self.revision.is_raw

    @property
    def revisions(self) -> list[Revision]:
        return [each for each in (self.revision, self.draft, self.successor) if each]
