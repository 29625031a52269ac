"""Keeps what has been seen of one pool's pods and processes, and makes a `PoolState` of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from batchyard.messages import ProcessReport, Stage
from batchyard_operator.kube.objects import Deployment
from batchyard_operator.kube.pods import UNSCHEDULABLE, Pod
from batchyard_operator.status import rules, stage_pods
from batchyard_operator.status.rules import Condition, PoolState
from batchyard_operator.status.stage_pods import StagePods


class PoolObserver:
    def __init__(self, mounted: frozenset[str]) -> None:
        self.crews = {stage: StagePods(stage) for stage in Stage}
        self.proved_mounts = mounted
        """The claims that pods have started with, or that were there before this operator."""
        self._reports: Sequence[ProcessReport] | None = None
        self._sightings: dict[Stage, stage_pods.Sightings] = {}
        self._faults: dict[Stage, tuple[str, Condition | None]] = {}
        """Each stage's last template, and its fault. That outlasts the pods, since sleep mends nothing."""

    def see_pods(
        self, stage: Stage, live: Deployment | None, pods: Sequence[Pod], now: float, wall_time: float
    ) -> None:
        if self.crews[stage].is_proved:  # a fault of some spare replica is not one to sleep on
            self._faults.pop(stage, None)
        seen = self._sightings[stage] = stage_pods.sight(pods, self._sightings.get(stage, {}), now, wall_time)
        with_ages = [(pod, now - seen[pod.stamp.uid, pod.since]) for pod in pods]
        crew = self.crews[stage] = StagePods(stage, live, with_ages)
        if live and live.replicas:
            self._faults[stage] = live.template, crew.fault

    def see_reports(self, reports: Sequence[ProcessReport] | None) -> None:
        """Call after `see_pods`. There are none to be had while Redis is away."""
        self._reports = reports
        if reports:
            self.proved_mounts = frozenset.intersection(*(each.claims for each in reports))
        if (infer := self.crews[Stage.INFER].deployment) and infer.replicas:
            lacks = (each.no_gpu for each in reports or () if each.no_gpu and each.template == infer.template)
            if lack := min(lacks, default=None):
                remedy = "Give the pool a CUDA image, and the runtimeClassName that its nodes need"
                fault = rules.stalled("GPUMissing", f"a pod of infer has no GPU: {lack}. {remedy}")
                self._faults[Stage.INFER] = infer.template, fault

    def view(self, live: Mapping[Stage, Deployment], problem: Condition | None) -> PoolState:
        """`live` may have been applied since the pods were seen, and then has pods yet to come."""
        if self._reports is None:
            return PoolState(problem=problem)
        templates = {stage: each.template for stage, each in live.items()}
        is_asleep = any(not each.replicas for each in live.values())
        view = replace(PoolState.of(self._reports, templates), is_asleep=is_asleep)
        proved = {stage for stage, crew in self.crews.items() if crew.has_proved(templates.get(stage))}
        return rules.with_faults(view, problem, dict(self._standing_faults(live)), proved)

    def _standing_faults(self, live: Mapping[Stage, Deployment]) -> Iterator[tuple[Stage, Condition]]:
        """Those of the latest rollout. Workers that fit nowhere while infer sleeps may be waiting for it."""
        infer_sleeps = Stage.INFER in live and not live[Stage.INFER].replicas
        for stage, (template, fault) in self._faults.items():
            if not fault or stage not in live or template != live[stage].template:
                continue
            if not (infer_sleeps and stage is not Stage.INFER and fault.reason == UNSCHEDULABLE):
                yield stage, fault
