"""Writes the summary of `GET /status`: the model at fault, what else is wrong, and what to show first."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from batchyard.errors import list_names
from batchyard.messages import Stage
from batchyard.policy.faults import Diagnosis, ModelActivity, find_fault, severity
from batchyard.telemetry.overview import (
    WINDOW_SECONDS,
    Fault,
    ModelOverview,
    PoolOverview,
    Problem,
    ProblemKind,
    Summary,
)

MAX_NAMED = 3
"""The most names in a sentence, and the most problems of one kind. The rest are only counted."""
MAX_CAUSE_CHARACTERS = 400

_LINKS = {
    "slow": "is the slowest model, mostly in",
    "busy": "keeps other models waiting in",
    "running": "is still running in",
    "waiting": "is waiting on",
}
_HEADLINES: dict[ProblemKind, str] = {
    "load_failed": "A model has failed to load",
    "update_failed": "An update has failed",
    "invalid_file": "A file has a mistake",
    "no_replica": "A stage has no ready replica",
}


def write_summary(
    pools: Sequence[PoolOverview],
    activity: Sequence[ModelActivity],
    file_errors: Sequence[str] = (),
    *,
    hides_models: bool = False,
) -> Summary:
    """Summarize what a caller sees. `activity` also covers other models of the pools, which are never named.

    `hides_models` says whether any model needs a key that the caller lacks.
    """
    models = [model for pool in pools for model in pool.models]
    visible = {model.name for model in models}
    diagnosis, problems = find_fault(activity, visible), list(_problems(pools, models, file_errors))
    fault = None
    cut_off = next((model for model in models if model.breakers), None)
    # Some healthy model is always the slowest, so that alone matters less than an open breaker.
    if cut_off and (diagnosis is None or (diagnosis.reason == "slow" and not diagnosis.victims)):
        pool = next(pool for pool in pools if any(model is cut_off for model in pool.models))
        fault = Fault(cut_off.name, pool.name, None, [])
        headline = f"{cut_off.name} has an open circuit breaker"
        detail = f"Requests are refused at once. {_describe_trial(cut_off.breakers[0].retry_after)}"
    elif diagnosis is None:
        headline, detail = _without_fault(models, problems, hides_models)
    else:
        culprit, stage = diagnosis.culprit, diagnosis.stage
        name = culprit.name if culprit.name in visible else None
        fault = Fault(name, culprit.pool, stage.value, diagnosis.victims)
        if name:
            headline, detail = f"{name} {_LINKS[diagnosis.reason]} {stage}", _explain(diagnosis)
        else:
            headline = f"Another model keeps {list_names(diagnosis.victims)} waiting in {stage}"
            detail = f"It shares the pool {culprit.pool}, and needs another key."
    detail = " ".join([detail, *_pending_updates(models)])
    return Summary(headline, detail, fault, problems, _rank(models, activity, fault))


def _explain(diagnosis: Diagnosis) -> str:
    model, stage = diagnosis.culprit, diagnosis.stage
    traffic, flow = model.traffic, model.stages[stage]
    queued = _count(traffic.queued, "item")
    if diagnosis.reason == "waiting":
        sentences = [f"It has {queued} queued, and has given no answer lately."]
        sentences += ["It is loading."] * model.is_loading
    elif diagnosis.reason == "running" or traffic.p95_ms is None:
        sentences = [f"It has {_count(traffic.running, 'item')} running, and {queued} queued."]
    else:
        sentences = [
            f"Its p95 is {_duration(traffic.p95_ms)}.",
            f"In {stage}, an item takes {_duration(flow.wait_ms)} of waiting and "
            f"{_duration(flow.work_ms)} of work.",
        ]
        sentences += [
            f"It also holds items up in {before}, for {_duration(each.wait_ms)}."
            for before, each in model.stages.items()
            if before.next_stage is stage and each.held_up
        ]
    if diagnosis.victims and diagnosis.reason == "running":
        sentences.append(f"It keeps {list_names(diagnosis.victims)} waiting.")
    elif diagnosis.victims:
        sentences.append(
            f"It takes {diagnosis.share:.0%} of the time that {stage} works, "
            f"and keeps {list_names(diagnosis.victims)} waiting."
        )
    return " ".join(sentences)


def _pending_updates(models: Sequence[ModelOverview]) -> Iterator[str]:
    """Yield a sentence about the updates that wait, and one about those under test. Neither is a problem."""
    for state, words in (("waiting", "waiting"), ("testing", "being tested")):
        if names := [model.name for model in models if _rollout_state(model) == state]:
            subject = "The updates of {} are" if names[1:] else "The update of {} is"
            yield f"{subject.format(list_names(names))} {words}."


def _rollout_state(model: ModelOverview) -> str | None:
    return model.rollout.state if model.rollout else None


def _describe_trial(retry_after: int) -> str:
    return (
        f"It is tried again in {retry_after} s." if retry_after else "The next one is let through as a trial."
    )


def _without_fault(
    models: Sequence[ModelOverview], problems: Sequence[Problem], hides_models: bool
) -> tuple[str, str]:
    """Return the headline and its detail when no model is slow or stuck."""
    working = [model.name for model in models if model.traffic.running or model.traffic.queued]
    detail = f"No model has answered in the last {WINDOW_SECONDS} seconds."
    if working:
        detail = f"Requests are in progress for {list_names(working)}."
    if any(model.rejection for model in models) and not _failed_loads(models):
        return "An update was rejected", detail
    if headline := next((_HEADLINES[each.kind] for each in problems if each.kind in _HEADLINES), None):
        return headline, detail
    if not models and hides_models:
        return "Every model needs a key", "A model appears here once you give one of its keys."
    if not models:
        return "No models yet", "Declare an InferenceModel, and it appears here."
    if not problems and any(_rollout_state(model) == "waiting" for model in models):
        return "An update is waiting", detail
    return "Working" if working else "Only errors" if problems else "All quiet", detail


def _problems(
    pools: Sequence[PoolOverview], models: Sequence[ModelOverview], file_errors: Sequence[str]
) -> Iterator[Problem]:
    cut_off = [(model.name, each.message) for model in models for each in model.breakers]
    yield from _by_cause("breaker_open", "Circuit breaker open", cut_off)
    yield from _by_cause("load_failed", "Failed to load", _failed_loads(models))
    # A rejection has no kind of its own, because a released `batchyard status` refuses an unknown one.
    rejected = [(model.name, model.rejection) for model in models if model.rejection]
    yield from _by_cause("update_failed", "Rejected", rejected)
    outdated = [(model.name, error) for model, error in _other_errors(models) if model.state != "failed"]
    yield from _by_cause("update_failed", "Not updated", outdated)
    for error in file_errors[:MAX_NAMED]:
        yield Problem("invalid_file", _shorten(error))
    if file_errors[MAX_NAMED:]:
        yield Problem("invalid_file", "The files have more mistakes, which the server's log lists.")
    for stage in Stage:
        if unserved := [pool.name for pool in pools if _waits_for_replica(pool, stage)]:
            yield Problem(
                "no_replica", f"Items wait for {stage}, which has no ready replica: {list_names(unserved)}."
            )
    if erring := [model for model in models if model.traffic.errors_per_second]:
        rate = _number(sum(model.traffic.errors_per_second for model in erring))
        yield Problem("errors", f"Errors, {rate} a second: {list_names([model.name for model in erring])}.")


def _failed_loads(models: Sequence[ModelOverview]) -> list[tuple[str, str]]:
    return [(model.name, error) for model, error in _other_errors(models) if model.state == "failed"]


def _other_errors(models: Sequence[ModelOverview]) -> Iterator[tuple[ModelOverview, str]]:
    """Yield the models' errors, except those that only repeat a breaker's message or a rejection."""
    for model in models:
        if model.error and not (_is_only_cut_off(model) or model.is_only_rejected):
            yield model, model.error


def _is_only_cut_off(model: ModelOverview) -> bool:
    return any(each.message == model.error for each in model.breakers)


def _by_cause(kind: ProblemKind, title: str, causes: Sequence[tuple[str, str]]) -> Iterator[Problem]:
    """Yield a problem for each distinct cause, given pairs of a model's name and its cause."""
    names_by_cause = defaultdict(list)
    for name, cause in causes:
        names_by_cause[cause].append(name)
    for cause in list(names_by_cause)[:MAX_NAMED]:
        yield Problem(kind, f"{title}: {list_names(names_by_cause.pop(cause))}. Cause: {_shorten(cause)}")
    if rest := [name for names in names_by_cause.values() for name in names]:
        yield Problem(kind, f"{title}, for other causes: {list_names(rest)}.")


def _waits_for_replica(pool: PoolOverview, stage: Stage) -> bool:
    has_ready = any(replica.ready for replica in pool.crews[stage.value].replicas)
    return pool.traffic.stages[stage.value].queued > 0 and not has_ready


def _rank(
    models: Sequence[ModelOverview], activity: Sequence[ModelActivity], fault: Fault | None
) -> list[str]:
    """Return the models that need attention: the one at fault, then the stuck, erring, slow and failed.

    A model that only has a rollout comes last.
    """
    severities = {model.name: severity(model) for model in activity}

    def urgency(model: ModelOverview) -> tuple[float, ...]:
        stuck, p95 = severities.get(model.name, (0, 0))
        is_at_fault = fault is not None and fault.model == model.name
        traffic = model.traffic
        return (
            is_at_fault,
            stuck,
            traffic.errors_per_second > 0,
            p95,
            bool(traffic.slowest),
            bool(model.error or model.breakers),
            bool(model.rollout),
        )

    urgent = [
        each for each in models if each.name in severities or each.error or each.breakers or each.rollout
    ]
    return [model.name for model in sorted(urgent, key=urgency, reverse=True) if any(urgency(model))]


def _shorten(text: str) -> str:
    return text if len(text) <= MAX_CAUSE_CHARACTERS else f"{text[:MAX_CAUSE_CHARACTERS]}…"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 9.95 else f"{value:.1f}".removesuffix(".0")


def _duration(ms: float | None) -> str:
    ms = ms or 0
    return f"{_number(ms)} ms" if ms < 999.5 else f"{_number(ms / 1000)} s"
