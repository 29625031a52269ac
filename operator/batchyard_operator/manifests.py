"""Builds a pool's Deployments. Pure: the same spec always gives the same objects."""

import hashlib
import json

from batchyard.messages import Stage
from batchyard.resources.specs import PoolSpec
from batchyard_operator.objects import (
    CLAIMS_DIR,
    MONITOR_VARIABLE,
    TEMPLATE_VARIABLE,
    Json,
    Resource,
    deployment_name,
)
from batchyard_operator.settings import OperatorSettings

POOL_LABEL = "batchyard.dev/pool"
COMPONENT_LABEL = "app.kubernetes.io/component"

_GPU = "nvidia.com/gpu"
_USER = 10001
_SHM_DIR = "/dev/shm"
_HOME = "/cache"
_HOST_VARIABLE = "BATCHYARD_HOST"
_MONITOR_PORT = 19731
"""Below the ports that Linux hands out, and far from those that model libraries and sidecars listen on."""


def deployment(
    owner: Resource,
    spec: PoolSpec,
    claims: frozenset[str],
    stage: Stage,
    replicas: int,
    settings: OperatorSettings,
) -> Json:
    """`claims` hold the sources of the pool's models."""
    pool = owner.name
    digest = _digest(json.dumps(_template(pool, spec, claims, stage, settings, digest=""), sort_keys=True))
    # A surge pod would wait for ever for the GPU that the old pod holds.
    surge = 0 if _has_gpu(spec, stage) else 1
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {
            "name": deployment_name(pool, stage),
            "namespace": settings.namespace,
            "labels": _labels(pool, stage),
            "ownerReferences": [
                {
                    "apiVersion": owner.kind.api_version,
                    "kind": owner.kind.title,
                    "name": owner.name,
                    "uid": owner.stamp.uid,
                    "controller": True,
                }
            ],
        },
        "spec": {
            # Never left out: server-side apply would then reset it to 1.
            "replicas": replicas,
            "revisionHistoryLimit": 2,
            "selector": {"matchLabels": _selector(pool, stage)},
            "strategy": {
                "type": "RollingUpdate",
                "rollingUpdate": {"maxSurge": surge, "maxUnavailable": 1 - surge},
            },
            "template": _template(pool, spec, claims, stage, settings, digest),
        },
    }


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _selector(pool: str, stage: Stage) -> dict[str, str]:
    return {POOL_LABEL: pool, COMPONENT_LABEL: stage.value}


def _labels(pool: str, stage: Stage) -> dict[str, str]:
    return _selector(pool, stage) | {"app.kubernetes.io/managed-by": "batchyard-operator"}


def _has_gpu(pool_spec: PoolSpec, stage: Stage) -> bool:
    return stage is Stage.INFER and pool_spec.infer.gpus > 0


def _template(
    pool: str,
    pool_spec: PoolSpec,
    claims: frozenset[str],
    stage: Stage,
    settings: OperatorSettings,
    digest: str,
) -> Json:
    """Holds nothing that the stages read from the registry, so that changing those restarts no pod.

    The pods of this template, and of no other, put the `digest` in their reports.
    """
    volumes, mounts = _storage(pool, pool_spec.downloads.claim_name, claims, settings)
    container = {
        "name": stage.value,
        "image": pool_spec.image,
        "imagePullPolicy": settings.image_pull_policy,
        "command": ["batchyard", stage.value],
        "env": _env(pool, pool_spec, stage, settings, digest),
        **_given(envFrom=pool_spec.env_from),
        "ports": [{"name": "monitor", "containerPort": _MONITOR_PORT}],
        **_probes(),
        "resources": _resources(pool_spec, stage),
        "volumeMounts": mounts,
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    return {
        # Our labels come last, since the selectors need them.
        "metadata": _given(
            labels=pool_spec.pod_labels | _labels(pool, stage), annotations=pool_spec.pod_annotations
        ),
        "spec": {
            "containers": [container],
            "volumes": volumes,
            # No fsGroup: the kubelet would change the owner of the node's whole /dev/shm.
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": _USER,
                "runAsGroup": _USER,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            # The Service named batchyard would set BATCHYARD_PORT to a URL.
            "enableServiceLinks": False,
            "automountServiceAccountToken": False,
            **_given(
                serviceAccountName=pool_spec.service_account_name,
                priorityClassName=pool_spec.priority_class_name,
            ),
            **_placement(pool, pool_spec, stage),
        },
    }


def _given(**fields: object) -> Json:
    return {key: value for key, value in fields.items() if value}


def _probes() -> Json:
    """The last resort. A stage's parent process fails them for 30 s before it replaces a stuck worker itself.

    There is no readiness probe: no Service leads here, and heartbeats say what a pod can do.
    """
    health = {"httpGet": {"path": "/healthz", "port": "monitor"}, "timeoutSeconds": 10}
    return {
        "startupProbe": health | {"periodSeconds": 2, "failureThreshold": 150},
        "livenessProbe": health | {"periodSeconds": 10, "failureThreshold": 10},
    }


def _env(pool: str, pool_spec: PoolSpec, stage: Stage, settings: OperatorSettings, digest: str) -> list[Json]:
    values = {
        "BATCHYARD_POOL": pool,
        TEMPLATE_VARIABLE: digest,
        "BATCHYARD_REDIS_URL": settings.redis_url,
        "BATCHYARD_SHM_DIR": _SHM_DIR,
        "BATCHYARD_CLAIMS_DIR": CLAIMS_DIR,
        "BATCHYARD_DEVICE": "cuda" if _has_gpu(pool_spec, stage) else "cpu",
        MONITOR_VARIABLE: str(_MONITOR_PORT),
        "HOME": _HOME,
    }
    password = {"secretKeyRef": {"name": settings.redis_secret, "key": "password"}}
    variables: list[Json] = [
        *({"name": key, "value": value} for key, value in values.items()),
        {"name": "BATCHYARD_REDIS_PASSWORD", "valueFrom": password},
        # The kubelet probes the pod's own address, so the host is not the pool's to change.
        {"name": _HOST_VARIABLE, "value": "0.0.0.0"},
        *(variable.as_written() for variable in pool_spec.env if variable.name != _HOST_VARIABLE),
        *({"name": key, "value": value} for key, value in pool_spec.settings(stage).items()),
    ]
    # Server-side apply refuses a name that comes twice. The last one wins, as it would in a pod.
    last = {variable["name"]: variable for variable in variables}
    return [variable for variable in variables if last[variable["name"]] is variable]


def _resources(pool_spec: PoolSpec, stage: Stage) -> Json:
    resources: Json = getattr(pool_spec, stage).resources.as_written()
    if _has_gpu(pool_spec, stage):
        return resources | {"limits": resources.get("limits", {}) | {_GPU: pool_spec.infer.gpus}}
    return resources


def _storage(
    pool: str, downloads: str, claims: frozenset[str], settings: OperatorSettings
) -> tuple[list[Json], list[Json]]:
    volumes: list[Json] = [
        {"name": "shm", "persistentVolumeClaim": {"claimName": settings.shm_claim}},
        {"name": "cache", "persistentVolumeClaim": {"claimName": downloads}}
        if downloads
        else {"name": "cache", "emptyDir": {}},
        {"name": "tmp", "emptyDir": {}},
    ]
    mounts: list[Json] = [
        {"name": "shm", "mountPath": _SHM_DIR, "subPath": f"batchyard/{settings.namespace}/{pool}"},
        {"name": "cache", "mountPath": _HOME},
        {"name": "tmp", "mountPath": "/tmp"},
    ]
    # A pod that has one claim in two volumes never starts.
    present = {settings.shm_claim: "shm", downloads: "cache"}
    for claim in sorted(claims):
        name = present.get(claim, f"source-{_digest(claim)}")  # a claim's name may be too long, or have dots
        mounts.append({"name": name, "mountPath": f"{CLAIMS_DIR}/{claim}", "readOnly": True})
        if claim not in present:
            volumes.append({"name": name, "persistentVolumeClaim": {"claimName": claim, "readOnly": True}})
    return volumes, mounts


def _placement(pool: str, pool_spec: PoolSpec, stage: Stage) -> Json:
    """Keeps the pool on one node, where its pods can share memory."""
    infer = pool_spec.infer
    fields: Json = {"tolerations": infer.tolerations}
    if stage is Stage.INFER:
        # Affinity acts only at scheduling, so workers cannot follow a new infer pod: it goes to them.
        workers = [
            {"weight": 100, "podAffinityTerm": _beside(pool, worker)}
            for worker in (Stage.PREPROCESS, Stage.POSTPROCESS)
        ]
        affinity = {"preferredDuringSchedulingIgnoredDuringExecution": workers}
        fields |= {"nodeSelector": infer.node_selector, "runtimeClassName": infer.runtime_class_name}
    else:
        affinity = {"requiredDuringSchedulingIgnoredDuringExecution": [_beside(pool, Stage.INFER)]}
    return {"affinity": {"podAffinity": affinity}} | _given(**fields)


def _beside(pool: str, stage: Stage) -> Json:
    return {"labelSelector": {"matchLabels": _selector(pool, stage)}, "topologyKey": "kubernetes.io/hostname"}
