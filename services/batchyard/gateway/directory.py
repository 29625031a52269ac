"""What the gateway knows of the models: the registry, and how each stands."""

import asyncio
import math
import time
from collections.abc import Sequence

from pydantic import BaseModel

from batchyard.broker.intake import Intake
from batchyard.broker.wire import Survey
from batchyard.errors import BrokerUnavailable, InvalidInput, LoadError, MalformedRequest, UnknownModel
from batchyard.messages import ModelState, ServedModel, Stage, State
from batchyard.registry.naming import Catalog

_NOUNS = {"text": "text", "image": "images"}


class ModelInfo(BaseModel):
    name: str
    aliases: list[str]
    task: str | None
    pool: str
    state: State
    error: str | None
    engine: str | None
    optimizing: bool
    memory_bytes: int | None
    queued: int
    loads: int


class Directory:
    """Keeps a copy of the registry. Redis refuses items addressed from a stale one, so it may lag."""

    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self.catalog: Catalog | None = None
        self._read_at = 0.0
        self._embeds: dict[str, tuple[str, ...]] = {}
        """By revision, which never changes."""

    async def refresh(self) -> Catalog:
        registry = await self._intake.registry()
        if registry is None:
            raise BrokerUnavailable("the list of models has not been published yet: is the operator running?")
        self.catalog, self._read_at = Catalog(*registry), time.monotonic()
        return self.catalog

    async def find(self, name: str, *, max_age: float = math.inf) -> tuple[ServedModel, str]:
        """The model, and the version of the registry that says so."""
        catalog, stale = self.catalog, time.monotonic() - self._read_at >= max_age
        if stale or catalog is None or name not in catalog or catalog.find(name).revision is None:
            catalog = await self.refresh()
        return catalog.find(name), catalog.version

    async def describe(self, models: Sequence[ServedModel]) -> list[ModelInfo]:
        surveys = {pool: await self._intake.survey(pool) for pool in {model.pool for model in models}}
        return [_info(model, surveys[model.pool]) for model in models]

    async def embedder(self, kind: str, name: str | None) -> str:
        """The model to embed `kind` with: the one named, or else the only one that can."""
        if name is not None:
            model, _ = await self.find(name)
            if (embeds := await self._what_it_embeds(model)) is not None and kind not in embeds:
                raise InvalidInput(f"the model {model.name!r} does not embed {_NOUNS[kind]}")
            return name
        models = (await self.refresh()).models
        known = await asyncio.gather(*map(self._what_it_embeds, models))
        able = [model.name for model, embeds in zip(models, known, strict=True) if embeds and kind in embeds]
        unknown = [model.name for model, embeds in zip(models, known, strict=True) if embeds is None]
        if len(able) > 1:
            raise MalformedRequest(
                f"several models embed {_NOUNS[kind]}: add ?model= with one of {', '.join(able)}"
            )
        if not able and len(unknown) > 1:
            raise LoadError(
                f"{', '.join(unknown)} are not loaded yet: add ?model= to say which embeds {_NOUNS[kind]}"
            )
        if not able + unknown:
            raise UnknownModel(
                f"no model here embeds {_NOUNS[kind]}: GET /models lists those that are served"
            )
        return (able + unknown)[0]

    async def _what_it_embeds(self, model: ServedModel) -> tuple[str, ...] | None:
        """None until a stage has read its checkpoint."""
        if model.revision is None:
            return None
        if model.revision.custom:
            return ()
        if model.revision.id not in self._embeds:
            for state in (await self._intake.survey(model.pool)).loaded(model.revision.id).values():
                self._embeds[model.revision.id] = state.embeds
        return self._embeds.get(model.revision.id)


def _info(model: ServedModel, survey: Survey) -> ModelInfo:
    revision = model.revision.id if model.revision else ""
    states, loaded = survey.states(revision), survey.loaded(revision)
    error = model.error or next((s.error for stage, s in states if s.error and stage not in loaded), None)
    infer = loaded.get(Stage.INFER, ModelState("cold"))
    overall: State = "loading" if any(state.state == "loading" for _, state in states) else "cold"
    if error:
        overall = "failed"
    elif len(loaded) == len(Stage):
        overall = "loaded"
    return ModelInfo(
        name=model.name,
        aliases=model.aliases,
        task=next((state.task for state in loaded.values()), model.revision.task if model.revision else None),
        pool=model.pool,
        state=overall,
        error=error,
        engine=infer.engine,
        optimizing=infer.optimizing,
        memory_bytes=infer.memory_bytes,
        queued=survey.queued[revision],
        loads=sum(state.loads for stage, state in states if stage is Stage.INFER),
    )
