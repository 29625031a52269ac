"""Keeps a worker of each kind beside each infer pod, so that tensors can stay in that node's shared memory.

Affinity acts only when a pod is scheduled, and cannot tell which infer pod already has a worker. So the
operator labels the infer pods that lack one, and new workers prefer that label. A worker that is on the
wrong node is evicted, so that its replacement is scheduled again. A worker is called stranded if its node
has no infer pod.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from batchyard.messages import Stage
from batchyard_operator.kube.objects import Json
from batchyard_operator.kube.pods import Pod
from batchyard_operator.manifests.affinity import wants_worker_label
from batchyard_operator.status.stage_pods import StagePods

WORKERS = (Stage.PREPROCESS, Stage.POSTPROCESS)
FIRST_DELAY_SECONDS = 5.0
MAX_DELAY_SECONDS = 3600.0

_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"


class MoveBackoff(NamedTuple):
    """When a stage's misplaced worker may next be evicted. It starts again if infer's nodes change."""

    infer_nodes: frozenset[str]
    due: float
    delay: float


def pods_per_node(pods: StagePods) -> Counter[str]:
    return Counter(pod.node for pod in pods.active if pod.node)


def metadata_patches(stages: Mapping[Stage, StagePods]) -> dict[str, Json]:
    """Return a patch for each pod whose placement hints are out of date, by the pod's name.

    An infer pod gets a label for each kind of worker that its node lacks. A stranded worker gets a low
    deletion cost, so that it is the first to go in a scale-down.
    """
    patches: dict[str, Json] = {}
    nodes = {stage: pods_per_node(pods) for stage, pods in stages.items()}
    infer_nodes = nodes[Stage.INFER]
    for pod in stages[Stage.INFER].active:
        labels = {
            wants_worker_label(stage): "true" if pod.node and pod.node not in nodes[stage] else None
            for stage in WORKERS
        }
        if any(pod.labels.get(key) != value for key, value in labels.items()):
            patches[pod.name] = {"labels": labels}
    for pod in (pod for stage in WORKERS for pod in stages[stage].active):
        cost = "-1" if infer_nodes and pod.node and pod.node not in infer_nodes else None
        if pod.annotations.get(_DELETION_COST) in {"-1", None} - {cost}:  # Any other cost is the user's own.
            patches[pod.name] = {"annotations": {_DELETION_COST: cost}}
    return patches


def choose_move(
    infer: StagePods, workers: StagePods, backoff: MoveBackoff | None, now: float
) -> tuple[Pod | None, MoveBackoff | None]:
    """Return the worker to evict now, if any, and the backoff to pass to the next call.

    Each attempt waits longer than the last, because the right node may have no room for the worker.
    """
    if not workers.is_steady:
        return None, backoff
    infer_nodes = frozenset(pods_per_node(infer))
    if (pod := _find_misplaced(infer_nodes, workers)) is None:
        return None, None
    if backoff is None or backoff.infer_nodes != infer_nodes:
        return None, MoveBackoff(infer_nodes, now + FIRST_DELAY_SECONDS, FIRST_DELAY_SECONDS)
    if now < backoff.due:
        return None, backoff
    delay = min(3 * backoff.delay, MAX_DELAY_SECONDS)
    return pod, MoveBackoff(infer_nodes, now + delay, delay)


def _find_misplaced(infer_nodes: frozenset[str], workers: StagePods) -> Pod | None:
    """Return a stranded worker, or else one that shares its node while an infer node has no worker."""
    counts = pods_per_node(workers)
    scheduled = sorted((pod for pod in workers.active if pod.node), key=lambda pod: pod.name)
    stranded = [pod for pod in scheduled if infer_nodes and pod.node not in infer_nodes]
    surplus = [pod for pod in scheduled if counts[str(pod.node)] > 1 and infer_nodes - counts.keys()]
    return next(iter(stranded + surplus), None)
