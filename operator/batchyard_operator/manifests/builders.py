"""Builds a pool's Deployments and its disruption budget. Pure: one spec always gives the same objects."""

import hashlib
import json
from typing import NamedTuple

from batchyard.messages import Stage
from batchyard.resources.specs import PoolSpec
from batchyard_operator.kube.managed_fields import MANAGER
from batchyard_operator.kube.objects import (
    CLAIMS_DIR,
    GPU,
    MANAGED_LABEL,
    TEMPLATE_LABEL,
    TEMPLATE_VARIABLE,
    CustomResource,
    Json,
    Kind,
    deployment_name,
    selector,
)
from batchyard_operator.manifests import affinity
from batchyard_operator.settings import OperatorSettings

_USER = 10001
_SHM_DIR = "/dev/shm"
_HOME = "/cache"
_REDIS_TLS_DIR = "/redis-tls"
"""Where the chart has it too, since the URL names its files."""
_HOST_VARIABLE = "BATCHYARD_HOST"
_MONITOR_PORT = 19731
"""Below the ports that Linux hands out, and far from those that model libraries and sidecars listen on."""


class PvcMounts(NamedTuple):
    claims: frozenset[str] = frozenset()
    """Those that hold the sources of the pool's models."""
    one_node: bool = False
    """One of them, or that of its downloads, can be mounted by only one node at a time."""


def deployment(
    owner: CustomResource,
    stage: Stage,
    pod: Json,
    replicas: int | None,
    unavailable: int,
    settings: OperatorSettings,
) -> Json:
    """With none `unavailable`, a new pod is ready before an old one goes. Else old ones go first."""
    spec = {
        "revisionHistoryLimit": 2,
        "paused": False,
        "selector": {"matchLabels": selector(owner.name, stage)},
        "strategy": {
            "type": "RollingUpdate",
            "rollingUpdate": {"maxSurge": 0 if unavailable else 1, "maxUnavailable": unavailable},
        },
        "template": pod,
    }
    if replicas is not None:
        spec["replicas"] = replicas
    return _owned(Kind.DEPLOYMENT, owner, stage, settings, spec)


def budget(owner: CustomResource, unavailable: int, settings: OperatorSettings) -> Json:
    """For the infer pods. Workers need none: they are back in seconds, and items wait meanwhile."""
    spec = {
        "selector": {"matchLabels": selector(owner.name, Stage.INFER)},
        "maxUnavailable": unavailable,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return _owned(Kind.BUDGET, owner, Stage.INFER, settings, spec)


def template(pool: str, spec: PoolSpec, mounts: PvcMounts, stage: Stage, settings: OperatorSettings) -> Json:
    """Holds nothing that the stages read from the registry, so that changing those restarts no pod.

    The pods of this template, and of no other, put its digest in their reports.
    """
    digest = _digest(json.dumps(_template(pool, spec, mounts, stage, settings, digest=""), sort_keys=True))
    return _template(pool, spec, mounts, stage, settings, digest)


def _owned(kind: Kind, owner: CustomResource, stage: Stage, settings: OperatorSettings, spec: Json) -> Json:
    metadata = {
        "name": deployment_name(owner.name, stage),
        "namespace": settings.namespace,
        "labels": _labels(owner.name, stage),
        "ownerReferences": [owner.reference | {"controller": True}],
    }
    return {"apiVersion": kind.api_version, "kind": kind.title, "metadata": metadata, "spec": spec}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _labels(pool: str, stage: Stage) -> dict[str, str]:
    return selector(pool, stage) | {MANAGED_LABEL: MANAGER}


def _template(
    pool: str, pool_spec: PoolSpec, mounts: PvcMounts, stage: Stage, settings: OperatorSettings, digest: str
) -> Json:
    volumes, volume_mounts = _storage(pool, pool_spec.downloads.claim_name, mounts.claims, settings)
    container = {
        "name": stage.value,
        "image": pool_spec.image,
        "imagePullPolicy": settings.image_pull_policy,
        "command": ["batchyard", stage.value],
        "env": _env(pool, pool_spec, stage, settings, digest),
        **_given(envFrom=pool_spec.env_from),
        "ports": [{"name": "monitor", "containerPort": _MONITOR_PORT}],
        **_probes(),
        "terminationMessagePolicy": "FallbackToLogsOnError",  # for the status to quote
        "resources": _resources(pool_spec, stage),
        "volumeMounts": volume_mounts,
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    # Our labels come last, since the selectors need them.
    labels = pool_spec.pod_labels | _labels(pool, stage) | {TEMPLATE_LABEL: digest}
    return {
        "metadata": _given(labels=labels, annotations=pool_spec.pod_annotations),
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
                imagePullSecrets=list(settings.image_pull_secrets),
            ),
            **affinity.fields(
                pool,
                stage,
                pool_spec.infer,
                digest,
                shares_memory=bool(settings.shm_claim),
                one_node=mounts.one_node,
            ),
        },
    }


def _given(**fields: object) -> Json:
    return {key: value for key, value in fields.items() if value}


def _probes() -> Json:
    """Liveness is the last resort: a stage's parent process replaces a stuck worker itself.

    No Service leads here. Readiness is for rollouts and drains, which must not outrun a load.
    """

    def probe(path: str, period: int, failures: int) -> Json:
        get = {"path": path, "port": "monitor"}
        return {"httpGet": get, "timeoutSeconds": 10, "periodSeconds": period, "failureThreshold": failures}

    return {
        "startupProbe": probe("/healthz", 1, 300),
        "livenessProbe": probe("/healthz", 10, 10),
        "readinessProbe": probe("/readyz", 2, 3),
    }


def _env(pool: str, pool_spec: PoolSpec, stage: Stage, settings: OperatorSettings, digest: str) -> list[Json]:
    values = {
        "BATCHYARD_POOL": pool,
        TEMPLATE_VARIABLE: digest,
        "BATCHYARD_REDIS_URL": settings.redis_url,
        "BATCHYARD_SHM_DIR": _SHM_DIR,
        "BATCHYARD_CLAIMS_DIR": CLAIMS_DIR,
        "BATCHYARD_DEVICE": "cuda" if stage is Stage.INFER and pool_spec.infer.has_gpu else "cpu",
        "BATCHYARD_MONITOR_PORT": str(_MONITOR_PORT),
        "BATCHYARD_LOG_FORMAT": settings.log_format,
        "HOME": _HOME,
    }
    password = {"secretKeyRef": {"name": settings.redis_secret, "key": "password"}}
    variables: list[Json] = [
        *({"name": key, "value": value} for key, value in values.items()),
        *([{"name": "BATCHYARD_REDIS_PASSWORD", "valueFrom": password}] if settings.redis_secret else []),
        # The kubelet probes the pod's own address, so the host is not the pool's to change.
        {"name": _HOST_VARIABLE, "value": "0.0.0.0"},
        *(variable.as_written() for variable in pool_spec.env if variable.name != _HOST_VARIABLE),
        *({"name": key, "value": value} for key, value in pool_spec.settings(stage).items()),
    ]
    # Server-side apply refuses a name that comes twice. The last one wins, as it would in a pod.
    last = {variable["name"]: variable for variable in variables}
    return [variable for variable in variables if last[variable["name"]] is variable]


def _resources(pool_spec: PoolSpec, stage: Stage) -> Json:
    resources = pool_spec.stage(stage).resources.as_written()
    if stage is Stage.INFER and pool_spec.infer.gpus:
        return resources | {"limits": resources.get("limits", {}) | {GPU: pool_spec.infer.gpus}}
    return resources


def _storage(
    pool: str, downloads: str, claims: frozenset[str], settings: OperatorSettings
) -> tuple[list[Json], list[Json]]:
    own_folder = settings.shm_claim and f"batchyard/{settings.namespace}/{pool}"
    volumes: list[Json] = [
        {"name": "shm", "persistentVolumeClaim": {"claimName": settings.shm_claim}}
        if settings.shm_claim
        else {"name": "shm", "emptyDir": {"medium": "Memory"}},
        {"name": "cache", "persistentVolumeClaim": {"claimName": downloads}}
        if downloads
        else {"name": "cache", "emptyDir": {}},
        {"name": "tmp", "emptyDir": {}},
    ]
    mounts: list[Json] = [
        {"name": "shm", "mountPath": _SHM_DIR, **_given(subPath=own_folder)},
        {"name": "cache", "mountPath": _HOME},
        {"name": "tmp", "mountPath": "/tmp"},
    ]
    if settings.redis_tls_secret:
        volumes.append({"name": "redis-tls", "secret": {"secretName": settings.redis_tls_secret}})
        mounts.append({"name": "redis-tls", "mountPath": _REDIS_TLS_DIR, "readOnly": True})
    # A pod that has one claim in two volumes never starts.
    present = {settings.shm_claim: "shm", downloads: "cache"}
    for claim in sorted(claims):
        name = present.get(claim, f"source-{_digest(claim)}")  # a claim's name may be too long, or have dots
        mounts.append({"name": name, "mountPath": f"{CLAIMS_DIR}/{claim}", "readOnly": True})
        if claim not in present:
            volumes.append({"name": name, "persistentVolumeClaim": {"claimName": claim, "readOnly": True}})
    return volumes, mounts
