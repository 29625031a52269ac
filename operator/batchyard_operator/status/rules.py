"""Decides how a model or a pool stands, from the registry and the pods' reports. Pure."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self

import msgspec

from batchyard.messages import ProcessReport, Revision, ServedModel, Stage, loaded_in
from batchyard.registry.rollouts import is_pending, load_failure


class ConditionType(StrEnum):
    READY = "Ready"
    RECONCILING = "Reconciling"
    STALLED = "Stalled"


@dataclass(frozen=True)
class Condition:
    phase: ConditionType
    reason: str
    message: str

    @property
    def is_bad(self) -> bool:
        return self.phase is ConditionType.STALLED or self.reason == DEGRADED


def stalled(reason: str, message: str) -> Condition:
    return Condition(ConditionType.STALLED, reason, message)


def _reconciling(reason: str, message: str) -> Condition:
    return Condition(ConditionType.RECONCILING, reason, message)


DEGRADED = "Degraded"
APPLYING = _reconciling("Starting", "the Deployments are being applied")
ASLEEP = Condition(ConditionType.READY, "Asleep", "scaled to zero")
_NO_REDIS = _reconciling("RedisUnavailable", "the operator cannot reach Redis")
_ON_DEMAND = Condition(ConditionType.READY, "Checked", "serving, loaded on demand")


@dataclass(frozen=True)
class PoolState:
    """What is known of one pool's pods."""

    surveyed: bool = False
    reports: Sequence[ProcessReport] = ()
    """Of every pod, but without the failures of those being replaced: the new ones may do better."""
    current: Sequence[ProcessReport] = ()
    """Of the pods of the latest rollout."""
    mounted: frozenset[str] = frozenset()
    """The claims that every pod can read."""
    problem: Condition | None = None
    """Why the Deployments are not as the spec asks, or a stage has no pod that is."""
    shortfall: Condition | None = None
    """Why a stage that serves has fewer pods than it should."""
    is_down: bool = False
    """A stage has no pod that can serve, for the reason in `problem`."""
    is_asleep: bool = False

    @classmethod
    def of(cls, reports: Sequence[ProcessReport], templates: Mapping[Stage, str]) -> Self:
        """`templates` are the latest ones."""
        # That changes all the time under load, and each change has every model of the pool judged again.
        reports = [msgspec.structs.replace(each, held_up=frozenset()) for each in reports]
        current = [each for each in reports if each.template == templates.get(each.stage)]
        older = [_without_failures(each) for each in reports if each.template != templates.get(each.stage)]
        mounts = [each.claims for each in reports]
        return cls(True, current + older, current, frozenset.intersection(*mounts or [frozenset()]))


def with_faults(
    view: PoolState, problem: Condition | None, faults: Mapping[Stage, Condition], proved: Set[Stage]
) -> PoolState:
    """Adds what is wrong with each stage's pods. The `proved` stages have a new pod that is ready."""
    # Infer comes first, since workers may be waiting to follow it.
    found = [(stage, faults[stage]) for stage in sorted(faults)]
    shortfall = next((fault for stage, fault in found if stage in proved), None)
    stage, fault = next(((stage, fault) for stage, fault in found if stage not in proved), (None, None))
    if problem or not fault:
        return replace(view, problem=problem, shortfall=shortfall)
    if any(each.stage is stage and each not in view.current and not each.no_gpu for each in view.reports):
        return replace(view, problem=replace(fault, message=f"{fault.message}. The earlier pods serve on"))
    return replace(view, problem=fault, is_down=not view.is_asleep)


def of_pool(view: PoolState) -> Condition:
    if view.is_asleep:
        return view.problem or ASLEEP
    running = _short_of(view, Condition(ConditionType.READY, "Running", "running"))
    return view.problem or _awaited(view, view.current) or running


def of_model(entry: ServedModel, view: PoolState, *, dedicated: bool, claim: str | None) -> Condition:
    """`view` is of the pool that the latest spec names, and `claim` holds its source."""
    if dedicated and view.problem:
        return view.problem
    if entry.error:
        return despite(entry, stalled("SourceFailed" if entry.draft else "LoadFailed", entry.error))
    verdict = _progress(entry, view, view.current if dedicated else view.reports, claim)
    if view.problem and view.is_down:
        return stalled("PoolStalled", f"its pool is stalled: {view.problem.message}")
    if (
        verdict.phase is ConditionType.RECONCILING
        and view.problem
        and view.problem.phase is ConditionType.STALLED
    ):
        return despite(entry, stalled("PoolStalled", f"its pool is stalled: {view.problem.message}"))
    return _short_of(view, verdict) if dedicated and verdict.phase is ConditionType.READY else verdict


def despite(entry: ServedModel, verdict: Condition) -> Condition:
    """Adds to a verdict on the latest spec what serves in its place."""
    if entry.revision is None:
        return verdict
    return replace(verdict, message=f"{verdict.message}; revision {label(entry.revision)} serves on")


def with_keys(verdict: Condition, secret: str, fault: str | None) -> Condition:
    """For a model that names a Secret. That it is closed matters more than whatever else is wrong."""
    if fault:
        besides = f". Besides, {verdict.message}" if verdict.phase is ConditionType.STALLED else ""
        return stalled("KeysMissing", f"closed: {fault}{besides}")
    if verdict.phase is ConditionType.READY:
        return replace(verdict, message=f"{verdict.message}, with the keys of the Secret {secret}")
    return verdict


def label(revision: Revision) -> str:
    return revision.source.partition("@")[2] if revision.source.startswith("hf://") else revision.id


def _progress(
    entry: ServedModel, view: PoolState, reports: Sequence[ProcessReport], claim: str | None
) -> Condition:
    revision = None if entry.draft else entry.successor or entry.revision
    if revision and (failure := load_failure(revision, reports)):
        return stalled("LoadFailed", failure)
    if revision and not entry.successor and not entry.pinned:
        return _ON_DEMAND
    if revision and not entry.successor and view.is_asleep:
        return ASLEEP
    if awaited := _awaited(view, reports):
        return awaited
    if is_pending(entry) and claim and claim not in view.mounted:
        return _reconciling("Starting", f"waiting for pods that mount the claim {claim}")
    if revision is None:
        return _reconciling("Resolving", "checking the source")
    loaded = loaded_in(revision.id, reports)
    loading = [stage for stage in Stage if stage not in loaded]
    if loading or entry.successor:
        return _reconciling("Loading", f"loading in: {', '.join(loading or Stage)}")
    return Condition(ConditionType.READY, "Loaded", "serving")


def _short_of(view: PoolState, ready: Condition) -> Condition:
    if view.shortfall is None:
        return ready
    return Condition(ConditionType.READY, DEGRADED, f"{ready.message}, but {view.shortfall.message}")


def _awaited(view: PoolState, reports: Sequence[ProcessReport]) -> Condition | None:
    if not view.surveyed:
        return _NO_REDIS
    absent = [stage for stage in Stage if all(each.stage is not stage for each in reports)]
    return _reconciling("Starting", f"waiting for pods: {', '.join(absent)}") if absent else None


def _without_failures(report: ProcessReport) -> ProcessReport:
    return msgspec.structs.replace(
        report,
        models={id: state for id, state in report.models.items() if not state.error},
        checked={id: checked for id, checked in report.checked.items() if not checked.error},
    )
