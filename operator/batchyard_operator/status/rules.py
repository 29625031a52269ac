"""The rules that decide a pool's or a model's condition. In each function, the first rule that applies wins.

These functions are pure. The package's docstring says where their inputs come from.
"""

from collections.abc import Sequence
from dataclasses import replace

from batchyard.messages import OpenBreaker, ProcessReport, RolloutPhase, RolloutProgress, ServedModel, Stage
from batchyard.registry.readiness import is_pending, is_ready, load_failure, stages_not_loaded
from batchyard_operator.status.conditions import (
    ASLEEP,
    DEGRADED,
    KEY_CUT_OFF,
    LOAD_FAILED,
    RUNNING_EXAMPLES,
    SOURCE_FAILED,
    Condition,
    ConditionType,
    pool_stalled,
    ready,
    reconciling,
    revision_label,
    stalled,
)
from batchyard_operator.status.observer import PoolState
from batchyard_operator.status.rollout import rejected_condition, traffic_condition


def pool_condition(pool: PoolState) -> Condition:
    """Derive a ModelPool's condition. With no problem, it is Ready if asleep or if every stage runs."""
    if pool.problem:
        return pool.problem
    if pool.is_asleep:
        return ASLEEP
    if waiting := _waiting_for_pods(pool, pool.up_to_date_reports):
        return waiting
    return _with_degradation(ready("Running", "running"), pool)


def model_condition(entry: ServedModel, pool: PoolState, *, dedicated: bool, pvc: str | None) -> Condition:
    """Derive a model's condition from its registry entry, and the state of the pool that its spec names.

    A dedicated pool has no resource of its own, so its model shows all of its problems. A model in a shared
    pool shows only those that hold it up. `pvc` is the PVC that holds the model's source, if one does.
    """
    if dedicated and pool.problem:
        return pool.problem
    if entry.error:
        return with_serving_revision(
            stalled(SOURCE_FAILED if entry.draft else LOAD_FAILED, entry.error), entry
        )
    if pool.problem and pool.is_down:
        return pool_stalled(pool.problem)
    # A dedicated pool's settings are part of the model's spec, so pods with older settings do not count.
    progress = _rollout_progress(entry, pool, pool.up_to_date_reports if dedicated else pool.reports, pvc)
    if progress.type is ConditionType.RECONCILING and pool.problem and pool.problem.is_stalled:
        return with_serving_revision(pool_stalled(pool.problem), entry)
    if dedicated and progress.type is ConditionType.READY:
        progress = _with_degradation(progress, pool)
    # An update replaces the revision and so its breakers, which makes its progress the more useful news.
    if entry.revision and not is_pending(entry) and not progress.is_stalled:
        return _with_breakers(progress, pool.breakers.get(entry.revision.id, ()))
    return progress


def candidate_condition(
    entry: ServedModel,
    progress: RolloutProgress,
    pool: PoolState,
    serving_pool: PoolState,
    *,
    dedicated: bool,
) -> Condition:
    """Derive the condition of a model whose candidate is open to live traffic, or has been rejected.

    Either may last for days, and neither needs the pool awake. So a fault of the serving revision comes
    first, and `status.rollout` still shows the candidate. The two pools differ while the model is moving.
    """
    if dedicated and pool.problem:
        return pool.problem
    if serving_pool.problem and serving_pool.is_down:
        return pool_stalled(serving_pool.problem)
    if entry.revision and (failure := load_failure(entry.revision, serving_pool.reports)):
        return stalled(LOAD_FAILED, f"the serving revision cannot be loaded: {failure}")
    condition = rejected_condition(entry) if entry.error else _live_test_condition(entry, progress, pool)
    return _with_breakers(
        condition, serving_pool.breakers.get(entry.revision.id, ()) if entry.revision else ()
    )


def has_candidate_condition(entry: ServedModel) -> bool:
    """Return whether `candidate_condition` applies to the model, and not `model_condition`."""
    return bool(entry.candidate and entry.candidate.phase in (RolloutPhase.TRAFFIC, RolloutPhase.REJECTED))


def _live_test_condition(entry: ServedModel, progress: RolloutProgress, pool: PoolState) -> Condition:
    if pool.redis_error:
        return reconciling("RedisUnavailable", pool.redis_error)
    if pool.problem and pool.is_down:
        return with_serving_revision(pool_stalled(pool.problem), entry)
    if entry.successor and (failure := load_failure(entry.successor, pool.reports)):
        return with_serving_revision(stalled(LOAD_FAILED, failure), entry)
    return traffic_condition(progress)


def _with_breakers(condition: Condition, breakers: Sequence[OpenBreaker]) -> Condition:
    """Stall a model that is cut off for all callers, and name the keys that any other refuses."""
    if for_all := next((each for each in breakers if not each.key), None):
        remedy = "It is tried again with back-off, or at once after an update. Its pool's log has more"
        return stalled("BreakerOpen", f"{for_all.message}. {remedy}")
    if not breakers:
        return condition
    message = f"{condition.message}, but {'; '.join(each.message for each in breakers)}"
    reason = KEY_CUT_OFF if condition.type is ConditionType.READY else condition.reason
    return Condition(condition.type, reason, message)


def _rollout_progress(
    entry: ServedModel, pool: PoolState, reports: Sequence[ProcessReport], pvc: str | None
) -> Condition:
    """Say how far the latest spec has got: waiting for pods, being checked, loaded or tested, or served."""
    latest = None if entry.draft else entry.successor or entry.revision
    if latest and (failure := load_failure(latest, reports)):
        return stalled(LOAD_FAILED, failure)
    if latest and not is_pending(entry):
        if entry.pinned and pool.is_asleep:
            return ASLEEP
        if is_ready(entry, lambda _: reports):
            return (
                ready("Loaded", "serving") if entry.pinned else ready("Checked", "serving, loaded on demand")
            )
    if waiting := _waiting_for_pods(pool, reports):
        return waiting
    if is_pending(entry) and pvc and pvc not in pool.mounted_pvcs:
        return reconciling("Starting", f"waiting for pods that mount the claim {pvc}")
    if latest is None:
        return reconciling("Resolving", "checking the source")
    if (candidate := entry.candidate) and candidate.phase is RolloutPhase.EXAMPLES:
        message = f"revision {candidate.name}: waiting for a gateway to finish the examples"
        return reconciling(RUNNING_EXAMPLES, message)
    return reconciling("Loading", f"loading in: {', '.join(stages_not_loaded(latest, reports) or Stage)}")


def _waiting_for_pods(pool: PoolState, reports: Sequence[ProcessReport]) -> Condition | None:
    """Return a Reconciling condition unless every stage has a process that reports."""
    if pool.redis_error:
        return reconciling("RedisUnavailable", pool.redis_error)
    silent = [stage for stage in Stage if all(report.stage is not stage for report in reports)]
    return reconciling("Starting", f"waiting for pods: {', '.join(silent)}") if silent else None


def _with_degradation(condition: Condition, pool: PoolState) -> Condition:
    """Change a Ready condition's reason to Degraded if some replica cannot start."""
    if pool.degradation is None:
        return condition
    return ready(DEGRADED, f"{condition.message}, but {pool.degradation.message}")


def with_serving_revision(condition: Condition, entry: ServedModel) -> Condition:
    """Add to the message of a failed update that the earlier revision is still serving, if there is one."""
    if entry.revision is None:
        return condition
    label = revision_label(entry.revision)
    return replace(condition, message=f"{condition.message}; revision {label} serves on")


def with_api_keys(condition: Condition, secret: str, error: str | None) -> Condition:
    """Add the state of a model's Secret. If that gives no key, this outranks whatever else is wrong."""
    if error:
        besides = f". Besides, {condition.message}" if condition.is_stalled else ""
        return stalled("KeysMissing", f"closed: {error}{besides}")
    if condition.type is ConditionType.READY:
        return replace(condition, message=f"{condition.message}, with the keys of the Secret {secret}")
    return condition
