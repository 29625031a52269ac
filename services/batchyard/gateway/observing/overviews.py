"""Draws a pool for `GET /status` from its survey and its recent requests. No I/O lives here."""

from collections.abc import Mapping, Sequence

from batchyard.gateway.directory import info
from batchyard.messages import Report, ServedModel, Stage, Survey, loaded_in
from batchyard.overview import Cached, Crew, ModelOverview, PoolOverview, Replica
from batchyard.policy.rates import Second, Standing, summarize

Recent = Mapping[str, Sequence[Second]]


def of_pool(name: str, models: Sequence[ServedModel], survey: Survey, recent: Recent) -> PoolOverview:
    """It names no model but those given."""
    running = {stage: count.held for stage, count in survey.counts.items()}
    names = {revision.id: model.name for model in models for revision in model.revisions}
    reports = sorted(survey.reports, key=lambda report: report.process)
    return PoolOverview(
        name,
        {s.value: Crew(running[s], [_replica(r, names) for r in reports if r.stage is s]) for s in Stage},
        summarize((recent.get(each.name, ()) for each in models), _standing(models, survey, running)),
        # Redis does not count by model what is running.
        [_of_model(each, survey, recent, {} if models[1:] else running) for each in models],
        survey.shared_bytes,
    )


def _of_model(
    model: ServedModel, survey: Survey, recent: Recent, running: Mapping[Stage, int]
) -> ModelOverview:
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
        traffic=summarize([recent.get(model.name, ())], _standing([model], survey, running)),
    )


def _standing(models: Sequence[ServedModel], survey: Survey, running: Mapping[Stage, int]) -> Standing:
    ids = {revision.id for model in models for revision in model.revisions}
    return Standing(
        {stage: sum(waiting[id] for id in ids) for stage, waiting in survey.waiting.items()},
        running,
        {report.stage for report in survey.reports if report.held_up & ids},
    )


def _replica(report: Report, names: Mapping[str, str]) -> Replica:
    cache = [
        Cached(names[id], each.state, each.memory_bytes)
        for id, each in report.models.items()
        if id in names and each.state != "cold"
    ]
    return Replica(report.process, report.takes_more, sorted(cache, key=lambda each: each.model))
