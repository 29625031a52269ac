"""Finds what has happened to a pool's processes and is over, so that no condition would show it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from batchyard.messages import KILLED_FOR_MEMORY, ProcessReport, Stage
from batchyard_operator.kube.pods import MORE_MEMORY, OUT_OF_MEMORY
from batchyard_operator.status.stage_pods import StagePods

QUIET_SECONDS = 60
"""Between two of one kind in one stage. One bad input can end a process several times a second."""


class Incident(NamedTuple):
    id: str
    stage: Stage
    reason: str
    message: str


class IncidentDetector:
    def __init__(self) -> None:
        self._known: set[str] = set()
        self._told_at: dict[tuple[Stage, str], float] = {}

    def news(
        self, crews: Iterable[StagePods], reports: Sequence[ProcessReport], now: float
    ) -> list[Incident]:
        found, news = list(_find(crews, reports)), []
        for each in found:
            kind = each.stage, each.reason
            if each.id not in self._known and now - self._told_at.get(kind, -math.inf) >= QUIET_SECONDS:
                self._told_at[kind] = now
                news.append(each)
        self._known = {each.id for each in found}
        return news


def _find(crews: Iterable[StagePods], reports: Sequence[ProcessReport]) -> Iterator[Incident]:
    for crew in crews:
        for pod in crew.pods:
            if (restarts := pod.restarts_at_memory_kill) is not None:
                message = f"the pod {pod.name} was killed for memory. {MORE_MEMORY}"
                yield Incident(f"{pod.stamp.uid}/{restarts}", crew.stage, OUT_OF_MEMORY, message)
    for report in reports:
        if report.last_death and KILLED_FOR_MEMORY in report.last_death:
            yield Incident(report.process, report.stage, OUT_OF_MEMORY, f"{report.last_death}. {MORE_MEMORY}")
        elif report.last_death:
            message = f"{report.last_death}, and was replaced. Its pod's log has more"
            yield Incident(report.process, report.stage, "ProcessReplaced", message)
