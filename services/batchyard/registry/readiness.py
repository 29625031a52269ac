"""Says how far a model has got, from its registry entry and the heartbeat reports of its pool."""

from collections.abc import Callable, Sequence

from batchyard.messages import ProcessReport, Revision, RolloutPhase, ServedModel, Stage, loaded_in, states_of

ReportsByPool = Callable[[str], Sequence[ProcessReport]]
"""Returns the latest report of each process of the named pool. A call may cost a request to Redis."""


def is_pending(entry: ServedModel) -> bool:
    """Return whether the latest spec is still to be checked, loaded or tested, even if a load has failed."""
    candidate = entry.candidate
    return bool(
        entry.draft or entry.successor or (candidate and candidate.phase is not RolloutPhase.REJECTED)
    )


def is_in_progress(entry: ServedModel) -> bool:
    """Return whether the latest spec is pending, has not failed, and needs its pool awake to go on.

    A candidate that waits for live traffic does not, because a request wakes the pool.
    """
    awaits_traffic = entry.candidate is not None and entry.candidate.phase is RolloutPhase.TRAFFIC
    return is_pending(entry) and not entry.error and not awaits_traffic


def is_ready(entry: ServedModel, reports: ReportsByPool) -> bool:
    """Return whether the serving revision is ready for requests.

    A pinned model is ready when every stage has loaded it. Any other model is loaded on demand, so it is
    ready as soon as it has a serving revision.
    """
    if entry.revision is None:
        return False
    return not entry.pinned or not stages_not_loaded(entry.revision, reports(entry.pool))


def stages_not_loaded(revision: Revision, reports: Sequence[ProcessReport]) -> list[Stage]:
    """Return the stages in which no process holds the revision now."""
    loaded = loaded_in(revision.id, reports)
    return [stage for stage in Stage if stage not in loaded]


def is_ready_for_cutover(successor: Revision, reports: Sequence[ProcessReport]) -> bool:
    """Return whether every stage has loaded the revision at least once, even if it has since been evicted."""
    stages = {stage for stage, state in states_of(successor.id, reports) if state.loads}
    return len(stages) == len(Stage) and not load_failure(successor, reports)


def load_failure(revision: Revision, reports: Sequence[ProcessReport]) -> str | None:
    """Return `stage: cause` if a process has failed to load the revision and none of its stage holds it."""
    # Infer comes first, because it reads the most of a checkpoint. Its error also stays the same whatever
    # the workers report.
    for stage in (Stage.INFER, Stage.PREPROCESS, Stage.POSTPROCESS):
        states = [state for each, state in states_of(revision.id, reports) if each is stage]
        errors = [state.error for state in states if state.error]
        if errors and all(state.state != "loaded" for state in states):
            return f"{stage}: {min(errors)}"
    return None
