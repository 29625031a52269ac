"""Builds a pool's part of `GET /status` from its snapshot and its recent requests, with no I/O."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from batchyard.broker.gateway_client import RunningItems
from batchyard.gateway.models.info import model_info
from batchyard.gateway.telemetry.bases import base_overview, replica_overview
from batchyard.messages import ModelState, PoolSnapshot, RolloutProgress, ServedModel, Stage, loaded_in
from batchyard.policy.faults import ModelActivity
from batchyard.policy.request_stats import (
    AgedStats,
    PipelineLoad,
    busy_seconds,
    has_just_answered,
    summarize,
    usage_by_key,
)
from batchyard.telemetry.overview import (
    BaseOverview,
    BreakerOverview,
    ModelOverview,
    PoolOverview,
    ReplicaOverview,
    StageName,
    StageOverview,
)

RecentStats = Mapping[str, Sequence[AgedStats]]
"""The recent request counts, by model name."""
KeyFilter = Callable[[ServedModel, str], bool]
"""Says whether the caller may learn of the key that has this name at this model."""
_IDLE = summarize([], PipelineLoad({}, {}, set()))


class PoolReading(NamedTuple):
    """What Redis holds about one pool."""

    name: str
    snapshot: PoolSnapshot
    running: RunningItems
    recent: RecentStats
    rollouts: Mapping[str, RolloutProgress]
    """The progress of each model that has a candidate, by the model's name."""


def active_models(pool: PoolReading, models: Sequence[ServedModel]) -> dict[str, ModelActivity]:
    """Describe the models that have traffic. Idle ones are skipped, since a thousand would stall the loop."""
    present = set[str]().union(*pool.snapshot.waiting.values(), *pool.running.items.values())
    return {
        model.name: _activity(pool, model)
        for model in models
        if model.name in pool.recent or any(each.id in present for each in model.revisions)
    }


def pool_overview(
    pool: PoolReading, models: Sequence[ServedModel], overviews: list[ModelOverview]
) -> PoolOverview:
    """Describe a pool, given its models' overviews. No other model is named or counted."""
    load, snapshot = _pipeline_load(models, pool), pool.snapshot
    revisions = {revision.id: revision for model in models for revision in model.revisions}
    candidates = {model.successor.id for model in models if model.successor}
    reports = sorted(snapshot.reports, key=lambda report: report.process)
    stages: dict[StageName, StageOverview] = {
        stage.value: StageOverview(
            load.running[stage],
            [replica_overview(each, revisions, candidates) for each in reports if each.stage is stage],
        )
        for stage in Stage
    }
    return PoolOverview(
        pool.name,
        stages,
        summarize((pool.recent.get(each.name, ()) for each in models), load),
        overviews,
        snapshot.shm_bytes,
        _bases(pool, models, overviews, stages["infer"].replicas),
    )


def _bases(
    pool: PoolReading,
    models: Sequence[ServedModel],
    overviews: Sequence[ModelOverview],
    infer_replicas: Sequence[ReplicaOverview],
) -> list[BaseOverview]:
    by_name, fine_tunes = {model.name: model for model in models}, defaultdict(list)
    for each in overviews:
        if each.base:
            fine_tunes[each.base].append(each)
    bases = []
    for source, group in sorted(fine_tunes.items()):
        load = _pipeline_load([by_name[each.name] for each in group], pool)
        traffic = summarize((pool.recent.get(each.name, ()) for each in group), load)
        bases.append(base_overview(source, group, infer_replicas, traffic))
    return bases


def _activity(pool: PoolReading, model: ServedModel) -> ModelActivity:
    intervals, load = pool.recent.get(model.name, ()), _pipeline_load([model], pool)
    return ModelActivity(
        model.name,
        pool.name,
        summarize([intervals], load),
        busy_seconds(intervals),
        load.running,
        is_blocked=load.has_stalled and not has_just_answered(intervals),
        is_loading=model_info(model, pool.snapshot).state == "loading",
        streams=_streams(_loaded_in_infer(model, pool.snapshot)),
    )


def _loaded_in_infer(model: ServedModel, snapshot: PoolSnapshot) -> ModelState | None:
    return loaded_in(model.revision.id, snapshot.reports).get(Stage.INFER) if model.revision else None


def _streams(loaded: ModelState | None) -> bool:
    return bool(loaded and loaded.signature and loaded.signature.streaming)


def model_overview(
    pool: PoolReading, model: ServedModel, activity: ModelActivity | None, may_see: KeyFilter
) -> ModelOverview:
    info, revision = model_info(model, pool.snapshot), model.revision
    loaded = _loaded_in_infer(model, pool.snapshot)
    usage = usage_by_key(pool.recent[model.name]) if model.name in pool.recent else ()
    breakers = pool.snapshot.breakers.get(revision.id, ()) if revision else ()
    return ModelOverview(
        name=model.name,
        task=model.task,
        state=info.state,
        error=info.error,
        engine=info.engine,
        streams=_streams(loaded),
        max_batch=revision.max_batch if revision else None,
        traffic=activity.traffic if activity else _IDLE,
        faster_precisions=loaded.faster_precisions if loaded else (),
        custom=model.is_custom,
        usage=tuple(each for each in usage if may_see(model, each.key)),
        breakers=tuple(
            BreakerOverview(each.key, each.message, each.retry_after)
            for each in breakers
            if not each.key or may_see(model, each.key)
        ),
        base=info.base,
        revision=info.revision,
        rollout=pool.rollouts.get(model.name),
    )


def _pipeline_load(models: Sequence[ServedModel], pool: PoolReading) -> PipelineLoad:
    snapshot, running = pool.snapshot, pool.running
    ids = {revision.id for model in models for revision in model.revisions}
    return PipelineLoad(
        {stage: sum(waiting[id] for id in ids) for stage, waiting in snapshot.waiting.items()},
        {stage: sum(claimed[id] for id in ids) for stage, claimed in running.items.items()},
        {report.stage for report in snapshot.reports if report.backpressured & ids},
        bool(running.stalled & ids),
    )
