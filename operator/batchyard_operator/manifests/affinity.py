"""The fields of a pod template that say where it runs. Pure."""

from batchyard.messages import Stage
from batchyard.resources.specs import InferSpec
from batchyard_operator.kube.objects import GPU, TEMPLATE_LABEL, Json, selector

LOST_NODE_SECONDS = 10
"""How long a pod outlasts the news that its node is lost. Kubernetes' 300 would outlast the requests too."""

_HOST = "kubernetes.io/hostname"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def wants_label(worker: Stage) -> str:
    """On an infer pod whose node has no such worker."""
    return f"batchyard.dev/wants-{worker}"


def fields(
    pool: str, stage: Stage, infer: InferSpec, digest: str, *, shares_memory: bool, one_node: bool
) -> Json:
    """`one_node`: the pool mounts a claim that only one node can. Otherwise, a place is a preference."""
    ours = selector(pool, stage) | {TEMPLATE_LABEL: digest}
    infers = selector(pool, Stage.INFER)
    placement: Json = {"tolerations": _tolerations(infer), "nodeSelector": infer.node_selector}
    if stage is Stage.INFER:
        placement["runtimeClassName"] = infer.runtime_class_name
    if one_node and stage is Stage.INFER:
        workers = [_prefer(100, selector(pool, each)) for each in Stage if each is not stage]
        placement["affinity"] = {"podAffinity": {_PREFERRED: workers}}
    elif one_node:
        placement["affinity"] = {"podAffinity": {_REQUIRED: [_beside(infers)]}}
    elif stage is Stage.INFER:
        # The scheduler also heeds the workers' liking for it, so a new rollout goes where the last one was.
        placement["affinity"] = {"podAntiAffinity": {_PREFERRED: [_prefer(100, ours)]}}
    elif shares_memory:
        lonely = infers | {wants_label(stage): "true"}
        placement["affinity"] = {"podAffinity": {_PREFERRED: [_prefer(2, infers), _prefer(100, lonely)]}}
        # A weak one, in place of the scheduler's own, which would all but cancel the affinity.
        spread = {"maxSkew": 10, "whenUnsatisfiable": "ScheduleAnyway"}
        placement["topologySpreadConstraints"] = [_beside(ours) | spread]
    return {key: value for key, value in placement.items() if value}


def _tolerations(infer: InferSpec) -> list[Json]:
    """The pool's own go over ours."""
    ours: list[Json] = [
        {"key": f"node.kubernetes.io/{state}", "effect": "NoExecute", "tolerationSeconds": LOST_NODE_SECONDS}
        for state in ("not-ready", "unreachable")
    ]
    if infer.has_gpu:  # clouds taint their GPU nodes so, and exempt only the pods that ask for a GPU
        ours.append({"key": GPU, "effect": "NoSchedule"})
    named = [each.get("key") for each in infer.tolerations]
    return [*infer.tolerations, *(each | {"operator": "Exists"} for each in ours if each["key"] not in named)]


def _beside(labels: dict[str, str]) -> Json:
    return {"labelSelector": {"matchLabels": labels}, "topologyKey": _HOST}


def _prefer(weight: int, labels: dict[str, str]) -> Json:
    return {"weight": weight, "podAffinityTerm": _beside(labels)}
