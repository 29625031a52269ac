"""Derives the state of a model, as `GET /models` shows it, from the reports of its pool's processes."""

from pydantic import BaseModel

from batchyard.messages import (
    LoadState,
    PoolSnapshot,
    RolloutProgress,
    ServedModel,
    Stage,
    loaded_in,
    states_of,
)


class ModelInfo(BaseModel):
    name: str
    aliases: list[str]
    task: str | None
    pool: str
    state: LoadState
    error: str | None
    engine: str | None
    engine_reason: str | None
    optimizing: bool
    memory_bytes: int | None
    base: str | None
    base_memory_bytes: int | None
    queued: int
    loads: int
    revision: str | None
    rollout: RolloutProgress | None


def model_info(model: ServedModel, pool: PoolSnapshot, rollout: RolloutProgress | None = None) -> ModelInfo:
    revision = model.revision.id if model.revision else ""
    states, loaded = states_of(revision, pool.reports), loaded_in(revision, pool.reports)
    not_loaded = [state for stage, state in states if stage not in loaded]
    failure = next((state.error for state in not_loaded if state.error), None if revision else model.error)
    # A first revision is the successor until it has answered its examples.
    is_first_under_test = not revision and model.successor is not None
    is_loading = is_first_under_test or any(state.state == "loading" for state in not_loaded)
    infer = loaded.get(Stage.INFER)
    overall: LoadState = "loading" if is_loading else "cold"
    if failure:
        overall = "failed"
    elif infer:
        # Infer decides, because workers keep only a few processors and load a missing one quickly.
        overall = "loading" if is_loading or (model.pinned and len(loaded) < len(Stage)) else "loaded"
    # A breaker for one key is left out, because its message would show that key's name to every caller.
    cut_off = next((each.message for each in pool.breakers.get(revision, ()) if not each.key), None)
    base = (model.revision.base or None) if model.revision else None
    own_bytes = infer.memory_bytes if infer else None
    base_bytes = infer.base.memory_bytes if infer and infer.base else None
    if base is None and base_bytes is not None:
        # The model is itself the base of others, which its caller may not be allowed to know.
        own_bytes, base_bytes = (own_bytes or 0) + base_bytes, None
    return ModelInfo(
        name=model.name,
        aliases=model.aliases,
        task=model.task,
        pool=model.pool,
        state=overall,
        error=failure
        or cut_off
        or (model.error and f"the update failed, so the last revision serves on: {model.error}"),
        engine=infer.engine if infer else None,
        engine_reason=infer.engine_reason if infer else None,
        optimizing=infer.optimizing if infer else False,
        memory_bytes=own_bytes,
        base=base,
        base_memory_bytes=base_bytes,
        queued=pool.queued(revision),
        loads=sum(state.loads for stage, state in states if stage is Stage.INFER),
        revision=model.revision_name,
        rollout=rollout,
    )
