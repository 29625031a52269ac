"""Builds the volumes of a pool's pods, and their mounts."""

import hashlib

from batchyard.resources.specs import PoolSpec
from batchyard.resources.volumes import CLAIMS_DIR, HOME_DIR, REDIS_TLS_DIR, SHM_DIR, TMP_DIR, pvc_of_volume
from batchyard_operator.kube.objects import Json
from batchyard_operator.settings import DEFAULT_USER, OperatorSettings


def volumes_and_mounts(
    pool: str, spec: PoolSpec, source_pvcs: frozenset[str], settings: OperatorSettings
) -> tuple[list[Json], list[Json]]:
    """Return Batchyard's own volumes, then the pool's, and then those of its models' sources."""
    downloads = spec.downloads.claim_name
    volumes: list[Json] = [
        _pvc_volume("shm", settings.shm_claim)
        if settings.shm_claim
        else {"name": "shm", "emptyDir": {"medium": "Memory"}},
        _pvc_volume("cache", downloads) if downloads else {"name": "cache", "emptyDir": {}},
        {"name": "tmp", "emptyDir": {}},
    ]
    own_folder = {"subPath": _shm_folder(pool, settings)} if settings.shm_claim else {}
    mounts: list[Json] = [
        {"name": "shm", "mountPath": SHM_DIR, **own_folder},
        {"name": "cache", "mountPath": HOME_DIR},
        {"name": "tmp", "mountPath": TMP_DIR},
    ]
    if settings.redis_tls_secret:
        volumes.append({"name": "redis-tls", "secret": {"secretName": settings.redis_tls_secret}})
        mounts.append({"name": "redis-tls", "mountPath": REDIS_TLS_DIR, "readOnly": True})
    volumes += spec.volumes
    mounts += spec.volume_mounts
    for pvc in sorted(source_pvcs):
        # The name is hashed because a PVC's name may be too long for a volume, or may contain dots.
        name = f"source-{hashlib.sha256(pvc.encode()).hexdigest()[:12]}"
        # The kubelet does not apply fsGroup to a volume that is read-only, so a source keeps its owner.
        volumes.append(_pvc_volume(name, pvc, readOnly=True))
        mounts.append({"name": name, "mountPath": f"{CLAIMS_DIR}/{pvc}", "readOnly": True})
    return _one_volume_per_pvc(volumes, mounts)


def _pvc_volume(name: str, pvc: str, **options: bool) -> Json:
    return {"name": name, "persistentVolumeClaim": {"claimName": pvc, **options}}


def _shm_folder(pool: str, settings: OperatorSettings) -> str:
    """Name the pool's folder in /dev/shm. Each UID has its own, since only its writer can read a tensor."""
    user = settings.pod_security_context.get("runAsUser", "assigned")
    return f"batchyard/{settings.namespace}/{pool}" + ("" if user == DEFAULT_USER else f".{user}")


def _one_volume_per_pvc(volumes: list[Json], mounts: list[Json]) -> tuple[list[Json], list[Json]]:
    """Merge the volumes that name the same PVC, because a pod with one PVC in two volumes never starts.

    The first writable volume is kept, or else the first. The mounts of a read-only volume stay read-only.
    """
    by_pvc = [(pvc, volume) for volume in volumes if (pvc := pvc_of_volume(volume))]
    kept: dict[str, str] = {}
    redirects: dict[str, Json] = {}
    for pvc, volume in sorted(by_pvc, key=lambda each: _is_read_only(each[1])):
        if (name := kept.setdefault(pvc, volume["name"])) != volume["name"]:
            redirects[volume["name"]] = {"name": name} | ({"readOnly": True} if _is_read_only(volume) else {})
    return (
        [volume for volume in volumes if volume["name"] not in redirects],
        [mount | redirects.get(mount["name"], {}) for mount in mounts],
    )


def _is_read_only(volume: Json) -> bool:
    return bool(volume["persistentVolumeClaim"].get("readOnly"))
