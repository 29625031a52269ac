"""Names the volumes that every pod of a pool has, and checks that the pool's own do not clash with them."""

import posixpath
import re
from pathlib import PurePosixPath

from batchyard.resources.base import NAME_PATTERN, Object

SHM_DIR = "/dev/shm"
HOME_DIR = "/cache"
TMP_DIR = "/tmp"
CLAIMS_DIR = "/claims"
"""The folder in which a pod mounts the PVCs that hold sources."""
REDIS_TLS_DIR = "/redis-tls"
"""This must match the chart's mount path, because the Redis URL names files in it."""

_RESERVED_NAME = re.compile(r"shm|cache|tmp|redis-tls|source-[0-9a-f]{12}")
_RESERVED_PATHS = {
    SHM_DIR: "tensors",
    HOME_DIR: "downloads (see downloads.claimName)",
    TMP_DIR: "temporary files",
    CLAIMS_DIR: "pvc:// sources",
    REDIS_TLS_DIR: "the certificates of Redis",
    "/opt/batchyard": "its own code",
}
_OPEN_TO_MOUNTS = (HOME_DIR, TMP_DIR)
"""A volume may go inside these, since libraries look for their settings in the home folder."""


def pvc_of_volume(volume: Object) -> str | None:
    """Return the name of the PVC that a volume mounts, or None if it is of another kind."""
    source = volume.get("persistentVolumeClaim")
    name = source.get("claimName") if isinstance(source, dict) else None
    return name if isinstance(name, str) and name else None


def mount_path(mount: Object) -> PurePosixPath:
    """Return where a volume is mounted, in one spelling. Kubernetes puts a relative path under the root."""
    return PurePosixPath(posixpath.normpath(f"/{str(mount['mountPath']).lstrip('/')}"))


def check_volumes(volumes: list[Object]) -> list[Object]:
    """Raise ValueError unless each volume has a name of its own. The API server checks its other fields."""
    names = [volume.get("name") for volume in volumes]
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name) or len(name) > 63:
            raise ValueError("each volume needs a name of at most 63 lower-case letters, digits and dashes")
        if _RESERVED_NAME.fullmatch(name):
            raise ValueError(f"Batchyard has its own volume named {name!r}: choose another name")
        if names.count(name) > 1:
            raise ValueError(f"two volumes are named {name!r}")
    return volumes


def check_mounts(mounts: list[Object], volumes: list[Object]) -> list[Object]:
    """Raise ValueError unless each mount names one of `volumes`, and hides nothing that a stage needs."""
    names, paths = [volume["name"] for volume in volumes], set()
    for mount in mounts:
        if not all(mount.get(key) and isinstance(mount[key], str) for key in ("name", "mountPath")):
            raise ValueError("each mount needs a name and a mountPath")
        if mount["name"] not in names:
            raise ValueError(f"there is no volume named {mount['name']!r}: add it to volumes")
        if (path := mount_path(mount)) in paths:
            raise ValueError(f"two volumes are mounted at {path}")
        paths.add(path)
        for ours, use in _RESERVED_PATHS.items():
            is_inside = path.is_relative_to(ours) and ours not in _OPEN_TO_MOUNTS
            if is_inside or PurePosixPath(ours).is_relative_to(path):
                raise ValueError(f"cannot mount at {path}, because Batchyard uses {ours} for {use}")
    return mounts
