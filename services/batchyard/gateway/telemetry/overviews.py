"""Builds a pool's part of `GET /status` from its snapshot and its recent requests, with no I/O."""

from collections.abc import Mapping, Sequence

from batchyard.broker.gateway_client import RunningItems
from batchyard.gateway.models.info import model_info
from batchyard.messages import PoolSnapshot, ProcessReport, ServedModel, Stage, loaded_in
from batchyard.policy.request_stats import AgedStats, PipelineLoad, summarize
from batchyard.telemetry.overview import (
    CachedModelOverview,
    ModelOverview,
    PoolOverview,
    ReplicaOverview,
    StageName,
    StageOverview,
    TrafficOverview,
)

RecentStats = Mapping[str, Sequence[AgedStats]]
"""The recent request counts, by model name."""
_IDLE = summarize([], PipelineLoad({}, {}, set()))


def pool_overview(
    name: str,
    models: Sequence[ServedModel],
    snapshot: PoolSnapshot,
    running: RunningItems,
    recent: RecentStats,
) -> PoolOverview:
    """Describe a pool. Only the given models are named or counted, since the caller may not see others."""
    load = _pipeline_load(models, snapshot, running)
    names = {revision.id: model.name for model in models for revision in model.revisions}
    reports = sorted(snapshot.reports, key=lambda report: report.process)
    stages: dict[StageName, StageOverview] = {
        stage.value: StageOverview(
            load.running[stage], [_replica_overview(each, names) for each in reports if each.stage is stage]
        )
        for stage in Stage
    }
    present = set[str]().union(*snapshot.waiting.values(), *running.items.values())

    def traffic(model: ServedModel) -> TrafficOverview:
        """Summarize a model's traffic. Idle models are skipped, since a thousand would stall the loop."""
        if model.name not in recent and not any(each.id in present for each in model.revisions):
            return _IDLE
        return summarize([recent.get(model.name, ())], _pipeline_load([model], snapshot, running))

    return PoolOverview(
        name,
        stages,
        summarize((recent.get(each.name, ()) for each in models), load),
        [_model_overview(each, snapshot, traffic(each)) for each in models],
        snapshot.shm_bytes,
    )


def _model_overview(model: ServedModel, snapshot: PoolSnapshot, traffic: TrafficOverview) -> ModelOverview:
    info, revision = model_info(model, snapshot), model.revision
    loaded = loaded_in(revision.id, snapshot.reports).get(Stage.INFER) if revision else None
    return ModelOverview(
        name=model.name,
        task=model.task,
        state=info.state,
        error=info.error,
        engine=info.engine,
        streams=bool(loaded and loaded.signature and loaded.signature.streaming),
        max_batch=revision.max_batch if revision else None,
        traffic=traffic,
        faster_precisions=loaded.faster_precisions if loaded else (),
    )


def _pipeline_load(
    models: Sequence[ServedModel], snapshot: PoolSnapshot, running: RunningItems
) -> PipelineLoad:
    ids = {revision.id for model in models for revision in model.revisions}
    return PipelineLoad(
        {stage: sum(waiting[id] for id in ids) for stage, waiting in snapshot.waiting.items()},
        {stage: sum(claimed[id] for id in ids) for stage, claimed in running.items.items()},
        {report.stage for report in snapshot.reports if report.backpressured & ids},
        bool(running.stalled & ids),
    )


def _replica_overview(report: ProcessReport, names: Mapping[str, str]) -> ReplicaOverview:
    cache = [
        CachedModelOverview(names[id], each.state, each.memory_bytes)
        for id, each in report.models.items()
        if id in names and each.state != "cold"
    ]
    return ReplicaOverview(report.process, report.accepts_work, sorted(cache, key=lambda each: each.model))
