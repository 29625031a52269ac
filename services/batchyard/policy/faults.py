"""Decides which model and stage are at fault, for the console and `batchyard status` alike.

Models that share a pool wait for each other, so the model whose answers take longest may only be a victim.
The rule starts from the model that is worst off, and asks where its time goes. Its own work is its own fault.
Its wait for a stage is the fault of the models that use that stage's time. The largest cause is named.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import Literal, NamedTuple

from batchyard.messages import Stage
from batchyard.policy.request_stats import STALLED_SECONDS, cause_of_waits
from batchyard.telemetry.overview import WINDOW_SECONDS, StageTraffic, TrafficOverview

NOTICEABLE_MS = 10
"""A shorter wait is not blamed on a neighbour, because an idle pool has such waits too."""
FAIR_WAIT_MS = 2000
"""The scheduler serves a queue that has waited this long, so neighbours add at most this and a batch each."""


class ModelActivity(NamedTuple):
    """What one model has done in its pool lately, and what it is doing now."""

    name: str
    pool: str
    traffic: TrafficOverview
    busy: Mapping[Stage, float]
    """The seconds that each stage spent on the model's requests that finished in the window."""
    running: Mapping[Stage, int]
    is_blocked: bool = False
    """Whether it has a stalled item, and has answered nothing for as long."""
    is_loading: bool = False
    streams: bool = False

    @property
    def is_overrunning(self) -> bool:
        """Whether it is running an item that has already taken longer than its recent answers show."""
        is_usual = (self.traffic.p95_ms or 0) >= 1000 * STALLED_SECONDS
        return self.is_blocked and self.traffic.running > 0 and not is_usual

    @property
    def stages(self) -> dict[Stage, StageTraffic]:
        return {stage: self.traffic.stages[stage.value] for stage in Stage}


class Diagnosis(NamedTuple):
    """The model and the stage at fault."""

    culprit: ModelActivity
    stage: Stage
    reason: Literal["slow", "busy", "running", "waiting"]
    """Why it is named:

    - `slow`: its items take longest.
    - `busy`: its items are no slower than its victim's, but it uses the most of the stage's time.
    - `running`: it has been running an item for longer than any of its answers took.
    - `waiting`: its items stay queued, and no other model is the cause.
    """
    share: float
    """Its part of the time that the stage spent on all of the pool's models."""
    victims: list[str]
    """The other models for which it is the largest cause of delay."""


def find_fault(models: Sequence[ModelActivity], visible: Set[str]) -> Diagnosis | None:
    """Return what most delays the `visible` models, or None if nothing does.

    `models` must include their neighbours too. The culprit may be one of those, but the victims are visible.
    """
    by_pool = defaultdict(list)
    for model in models:
        by_pool[model.pool].append(model)
    uses = {pool: {stage: _StageUse(each, stage) for stage in Stage} for pool, each in by_pool.items()}
    causes = [
        (model, cause)
        for model in models
        if model.name in visible and (cause := _main_cause(model, uses[model.pool]))
    ]
    # A long request is no fault while there is no other request to compare it with, or to wait for it.
    if all(model.is_overrunning and not model.traffic.queued for model, _ in causes):
        return None
    worst, (culprit, stage) = max(causes, key=lambda pair: severity(pair[0]))
    victims = [model.name for model, (cause, _) in causes if cause is culprit and model is not culprit]
    use = uses[culprit.pool][stage]
    return Diagnosis(culprit, stage, _reason(culprit, worst, stage), use.share(culprit), sorted(victims))


def severity(model: ModelActivity) -> tuple[int, float]:
    """Return a key by which models with stuck queues are worst off, and then those with slow answers."""
    latency = 1000 * STALLED_SECONDS if model.is_overrunning else model.traffic.p95_ms or 0
    return model.traffic.queued if model.is_blocked else 0, latency


class _StageUse:
    """How the models of one pool have divided one stage's time."""

    def __init__(self, models: Sequence[ModelActivity], stage: Stage) -> None:
        self.seconds = {model.name: model.busy.get(stage, 0) for model in models}
        batch_ms = {model.name: model.stages[stage].work_ms or 0 for model in models}
        # Work is measured when its request ends. Until then, it is taken to fill the stage's remaining time.
        unfinished = [model for model in models if model.running.get(stage) and _is_unmeasured(model, stage)]
        remaining = max(WINDOW_SECONDS - sum(self.seconds.values()), STALLED_SECONDS)
        for model in unfinished:
            self.seconds[model.name] += remaining / len(unfinished)
            batch_ms[model.name] += 1000 * remaining / len(unfinished)
        self.total = sum(self.seconds.values())
        self.heaviest = max(models, key=lambda model: self.seconds[model.name])
        self.holders = sorted(
            (model for model in models if model.running.get(stage)),
            key=lambda model: (model.is_blocked, self.seconds[model.name]),
        )
        """The models that have items running in the stage, with the likeliest to be in the way last."""
        self._longest_wait_ms = FAIR_WAIT_MS + sum(batch_ms.values())

    def share(self, model: ModelActivity) -> float:
        return self.seconds[model.name] / self.total if self.total else 0

    def wait_for_others(self, model: ModelActivity, wait_ms: float) -> float:
        """Return the part of a wait that neighbours explain. The rest is the model's backlog, or its load."""
        if self.heaviest is model:
            return 0
        others_ms = 1000 * (self.total - self.seconds[model.name])
        explained = min(wait_ms * (1 - self.share(model)), others_ms, self._longest_wait_ms)
        return explained if explained >= NOTICEABLE_MS else 0


def _is_unmeasured(model: ModelActivity, stage: Stage) -> bool:
    return model.is_blocked or model.traffic.p95_ms is None or (model.streams and stage is Stage.INFER)


def _main_cause(model: ModelActivity, uses: Mapping[Stage, _StageUse]) -> tuple[ModelActivity, Stage] | None:
    """Return the model and the stage that cost this model most."""
    if model.is_blocked and model.traffic.queued:
        return _cause_of_stall(model, uses)
    if model.is_overrunning:
        return model, max(Stage, key=lambda stage: model.running.get(stage, 0))
    if model.traffic.p95_ms is None:
        return None
    stages, waits = model.stages, dict.fromkeys(Stage, 0.0)
    for stage, traffic in stages.items():
        waits[cause_of_waits(stage, stages)] += traffic.wait_ms or 0
    costs = []
    for stage, wait in waits.items():
        for_others = uses[stage].wait_for_others(model, wait)
        costs.append(((stages[stage].work_ms or 0) + wait - for_others, model, stage))
        costs.append((for_others, uses[stage].heaviest, stage))
    cost, culprit, stage = max(costs, key=lambda each: each[0])
    return (culprit, stage) if cost else None


def _cause_of_stall(model: ModelActivity, uses: Mapping[Stage, _StageUse]) -> tuple[ModelActivity, Stage]:
    stages = model.stages
    stage = cause_of_waits(max(Stage, key=lambda each: stages[each].queued), stages)
    use = uses[stage]
    if use.holders and not model.running.get(stage) and not model.is_loading:
        holder = use.holders[-1]
        if holder.is_blocked or use.seconds[holder.name] >= STALLED_SECONDS:
            return holder, stage
    return model, stage


def _reason(
    culprit: ModelActivity, worst: ModelActivity, stage: Stage
) -> Literal["slow", "busy", "running", "waiting"]:
    if culprit.is_overrunning and culprit.running.get(stage):
        return "running"
    if culprit is worst:
        is_stuck = culprit.is_blocked and culprit.traffic.queued
        return "waiting" if is_stuck and not culprit.running.get(stage) else "slow"
    is_slower = (culprit.stages[stage].work_ms or 0) > sum(
        each.work_ms or 0 for each in worst.stages.values()
    )
    return "slow" if is_slower else "busy"
