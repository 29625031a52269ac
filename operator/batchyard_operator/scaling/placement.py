"""Keeps a worker of each kind beside each infer pod, so that tensors stay on their node. Pure.

Affinity acts only as a pod is scheduled, and knows nothing of which infer pod has a worker already. So the
operator marks the infer pods that lack one, new workers are drawn to that mark, and a worker in the wrong
place is replaced.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from batchyard.messages import Stage
from batchyard_operator.kube.objects import Json
from batchyard_operator.kube.pods import Pod
from batchyard_operator.manifests.affinity import wants_label
from batchyard_operator.status.stage_pods import StagePods

WORKERS = (Stage.PREPROCESS, Stage.POSTPROCESS)
FIRST_DELAY_SECONDS = 5.0
LONGEST_DELAY_SECONDS = 3600.0

_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"


class MoveBackoff(NamedTuple):
    """Of a stage with a worker in the wrong place."""

    homes: frozenset[str]
    due: float
    delay: float


def nodes(crew: StagePods) -> Counter[str]:
    return Counter(pod.node for pod in crew.pods if pod.node)


def marks(crews: Mapping[Stage, StagePods]) -> dict[str, Json]:
    """By the name of a pod, a patch of its metadata. A stranded worker is the first to go in a scale-down."""
    patches: dict[str, Json] = {}
    homes = nodes(crews[Stage.INFER])
    for pod in crews[Stage.INFER].pods:
        labels = {
            wants_label(s): "true" if pod.node and pod.node not in nodes(crews[s]) else None for s in WORKERS
        }
        if any(pod.labels.get(key) != value for key, value in labels.items()):
            patches[pod.name] = {"labels": labels}
    for pod in (pod for stage in WORKERS for pod in crews[stage].pods):
        cost = "-1" if homes and pod.node and pod.node not in homes else None
        if pod.annotations.get(_DELETION_COST) in {"-1", None} - {cost}:  # any other is the user's own
            patches[pod.name] = {"annotations": {_DELETION_COST: cost}}
    return patches


def move(
    infer: StagePods, workers: StagePods, unrest: MoveBackoff | None, now: float
) -> tuple[Pod | None, MoveBackoff | None]:
    """The worker to replace now, if any. Each try waits longer, since the right node may have no room."""
    if not workers.is_steady:
        return None, unrest
    homes = frozenset(nodes(infer))
    if (pod := _misplaced(homes, workers)) is None:
        return None, None
    if unrest is None or unrest.homes != homes:
        return None, MoveBackoff(homes, now + FIRST_DELAY_SECONDS, FIRST_DELAY_SECONDS)
    if now < unrest.due:
        return None, unrest
    delay = min(3 * unrest.delay, LONGEST_DELAY_SECONDS)
    return pod, MoveBackoff(homes, now + delay, delay)


def _misplaced(homes: frozenset[str], workers: StagePods) -> Pod | None:
    """One that has no infer pod beside it, or else one too many on its node while another has none."""
    taken = nodes(workers)
    placed = sorted((pod for pod in workers.pods if pod.node), key=lambda pod: pod.name)
    stranded = [pod for pod in placed if homes and pod.node not in homes]
    spare = [pod for pod in placed if taken[str(pod.node)] > 1 and homes - taken.keys()]
    return next(iter(stranded + spare), None)
