"""Builds a pool's Deployments. Pure: the same spec always gives the same objects."""

import hashlib
import json

from batchyard.messages import Stage
from batchyard.resources import specs
from batchyard.resources.specs import ModelSpec, PoolSpec
from batchyard_operator.objects import Json, Resource
from batchyard_operator.settings import OperatorSettings

POOL_LABEL = "batchyard.dev/pool"
COMPONENT_LABEL = "app.kubernetes.io/component"

_GPU = "nvidia.com/gpu"
_USER = 10001
_SHM_DIR = "/dev/shm"
_CLAIMS_DIR = "/claims"
_HOME = "/cache"


def name(pool: str, stage: Stage) -> str:
    return f"{pool}-{stage}"


def deployment(
    owner: Resource, spec: ModelSpec, stage: Stage, replicas: int, settings: OperatorSettings
) -> Json:
    pool = owner.name
    # A surge pod would wait for ever for the GPU that the old pod holds.
    surge = 0 if _has_gpu(spec.dedicated_pool, stage) else 1
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {
            "name": name(pool, stage),
            "namespace": settings.namespace,
            "labels": _labels(pool, stage),
            "ownerReferences": [
                {
                    "apiVersion": specs.API_VERSION,
                    "kind": specs.KIND,
                    "name": owner.name,
                    "uid": owner.uid,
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
            "template": _template(pool, spec, stage, settings, template_hash(pool, spec, stage, settings)),
        },
    }


def template_hash(pool: str, spec: ModelSpec, stage: Stage, settings: OperatorSettings) -> str:
    """What the stage's pods of this rollout, and of no other, put in their reports."""
    template = _template(pool, spec, stage, settings, digest="")
    return hashlib.sha256(json.dumps(template, sort_keys=True).encode()).hexdigest()[:12]


def _selector(pool: str, stage: Stage) -> dict[str, str]:
    return {POOL_LABEL: pool, COMPONENT_LABEL: stage.value}


def _labels(pool: str, stage: Stage) -> dict[str, str]:
    return _selector(pool, stage) | {"app.kubernetes.io/managed-by": "batchyard-operator"}


def _has_gpu(pool_spec: PoolSpec, stage: Stage) -> bool:
    return stage is Stage.INFER and pool_spec.infer.gpus > 0


def _template(pool: str, spec: ModelSpec, stage: Stage, settings: OperatorSettings, digest: str) -> Json:
    """Holds nothing that the stages read from the registry, so that changing those restarts no pod."""
    pool_spec = spec.dedicated_pool
    volumes, mounts = _storage(pool, spec.claim, settings)
    container = {
        "name": stage.value,
        "image": pool_spec.image,
        "imagePullPolicy": settings.image_pull_policy,
        "command": ["batchyard", stage.value],
        "env": _env(pool, pool_spec, stage, settings, digest),
        "resources": _resources(pool_spec, stage),
        "volumeMounts": mounts,
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    return {
        "metadata": {"labels": _labels(pool, stage)},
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
            **_placement(pool, pool_spec, stage),
        },
    }


def _env(pool: str, pool_spec: PoolSpec, stage: Stage, settings: OperatorSettings, digest: str) -> list[Json]:
    values = {
        "BATCHYARD_POOL": pool,
        "BATCHYARD_TEMPLATE": digest,
        "BATCHYARD_REDIS_URL": settings.redis_url,
        "BATCHYARD_SHM_DIR": _SHM_DIR,
        "BATCHYARD_CLAIMS_DIR": _CLAIMS_DIR,
        "BATCHYARD_DEVICE": "cuda" if _has_gpu(pool_spec, stage) else "cpu",
        "HOME": _HOME,
    }
    password = {"secretKeyRef": {"name": settings.redis_secret, "key": "password"}}
    variables: list[Json] = [
        *({"name": key, "value": value} for key, value in values.items()),
        {"name": "BATCHYARD_REDIS_PASSWORD", "valueFrom": password},
        *(variable.as_written() for variable in pool_spec.env),
    ]
    # Server-side apply refuses a name that comes twice. The last one wins, as it would in a pod.
    last = {variable["name"]: variable for variable in variables}
    return [variable for variable in variables if last[variable["name"]] is variable]


def _resources(pool_spec: PoolSpec, stage: Stage) -> Json:
    resources: Json = getattr(pool_spec, stage).resources.as_written()
    if _has_gpu(pool_spec, stage):
        return resources | {"limits": resources.get("limits", {}) | {_GPU: pool_spec.infer.gpus}}
    return resources


def _storage(pool: str, claim: str | None, settings: OperatorSettings) -> tuple[list[Json], list[Json]]:
    volumes: list[Json] = [
        {"name": "shm", "persistentVolumeClaim": {"claimName": settings.shm_claim}},
        {"name": "cache", "emptyDir": {}},
        {"name": "tmp", "emptyDir": {}},
    ]
    mounts: list[Json] = [
        {"name": "shm", "mountPath": _SHM_DIR, "subPath": f"batchyard/{settings.namespace}/{pool}"},
        {"name": "cache", "mountPath": _HOME},
        {"name": "tmp", "mountPath": "/tmp"},
    ]
    if claim:
        volumes.append({"name": "source", "persistentVolumeClaim": {"claimName": claim, "readOnly": True}})
        mounts.append({"name": "source", "mountPath": f"{_CLAIMS_DIR}/{claim}", "readOnly": True})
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
    return {"affinity": {"podAffinity": affinity}} | {key: value for key, value in fields.items() if value}


def _beside(pool: str, stage: Stage) -> Json:
    return {"labelSelector": {"matchLabels": _selector(pool, stage)}, "topologyKey": "kubernetes.io/hostname"}
