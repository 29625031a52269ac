"""Draws a pool for `GET /status` from its survey and its recent requests. No I/O lives here."""

from collections.abc import Mapping, Sequence

from batchyard.broker.gateway_client import RunningItems
from batchyard.gateway.models.resolver import info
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

Recent = Mapping[str, Sequence[AgedStats]]
"""By model."""
_IDLE = summarize([], PipelineLoad({}, {}, set()))


def of_pool(
    name: str, models: Sequence[ServedModel], survey: PoolSnapshot, running: RunningItems, recent: Recent
) -> PoolOverview:
    """It names and counts no model but those given."""
    standing = _standing(models, survey, running)
    names = {revision.id: model.name for model in models for revision in model.revisions}
    reports = sorted(survey.reports, key=lambda report: report.process)
    crews: dict[StageName, StageOverview] = {
        stage.value: StageOverview(
            standing.running[stage], [_replica(each, names) for each in reports if each.stage is stage]
        )
        for stage in Stage
    }
    present = set[str]().union(*survey.waiting.values(), *running.items.values())

    def traffic(model: ServedModel) -> TrafficOverview:
        """Of a thousand models most are idle, and this runs beside live requests."""
        if model.name not in recent and not any(each.id in present for each in model.revisions):
            return _IDLE
        return summarize([recent.get(model.name, ())], _standing([model], survey, running))

    return PoolOverview(
        name,
        crews,
        summarize((recent.get(each.name, ()) for each in models), standing),
        [_of_model(each, survey, traffic(each)) for each in models],
        survey.shm_bytes,
    )


def _of_model(model: ServedModel, survey: PoolSnapshot, traffic: TrafficOverview) -> ModelOverview:
    about, revision = info(model, survey), model.revision
    loaded = loaded_in(revision.id, survey.reports).get(Stage.INFER) if revision else None
    return ModelOverview(
        name=model.name,
        task=model.task,
        state=about.state,
        error=about.error,
        engine=about.engine,
        streams=bool(loaded and loaded.signature and loaded.signature.streaming),
        max_batch=revision.max_batch if revision else None,
        traffic=traffic,
    )


def _standing(models: Sequence[ServedModel], survey: PoolSnapshot, running: RunningItems) -> PipelineLoad:
    ids = {revision.id for model in models for revision in model.revisions}
    return PipelineLoad(
        {stage: sum(waiting[id] for id in ids) for stage, waiting in survey.waiting.items()},
        {stage: sum(held[id] for id in ids) for stage, held in running.items.items()},
        {report.stage for report in survey.reports if report.held_up & ids},
        bool(running.stalled & ids),
    )


def _replica(report: ProcessReport, names: Mapping[str, str]) -> ReplicaOverview:
    cache = [
        CachedModelOverview(names[id], each.state, each.memory_bytes)
        for id, each in report.models.items()
        if id in names and each.state != "cold"
    ]
    return ReplicaOverview(report.process, report.takes_more, sorted(cache, key=lambda each: each.model))
