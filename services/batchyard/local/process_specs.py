"""The processes of a local stack: what `manifests` is to the operator."""

import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from batchyard.errors import SetupError
from batchyard.local.planner import LocalPoolPlan
from batchyard.local.processes import ProcessSpec
from batchyard.messages import Stage
from batchyard.settings import Settings

GET_REDIS = (
    "Install it with `apt install redis-server`, `dnf install valkey`, `brew install redis` or "
    "`conda install -c conda-forge redis-server`, or name a running one with --redis-url"
)


def redis(socket: Path) -> ProcessSpec:
    """A Redis that only this user can reach, and that keeps nothing on disk."""
    server = shutil.which("redis-server") or shutil.which("valkey-server")
    if server is None:
        raise SetupError(f"neither redis-server nor valkey-server is on PATH. {GET_REDIS}")
    banner = subprocess.run([server, "--version"], capture_output=True, text=True, check=False).stdout
    if old := re.search(r"v=([1-6]\.[\d.]+)", banner):
        raise SetupError(f"{server} is version {old[1]}, and Batchyard needs 7 or newer. {GET_REDIS}")
    options = {"port": 0, "unixsocket": socket, "save": "", "dir": socket.parent, "logfile": "redis.log"}
    return ProcessSpec(
        [server, *(str(word) for name in options for word in (f"--{name}", options[name]))], {}
    )


def gateway(settings: Settings, scratch: Path) -> ProcessSpec:
    return _role(
        "gateway", settings, scratch, {"BATCHYARD_HOST": settings.host, "BATCHYARD_PORT": str(settings.port)}
    )


def stages(pools: Mapping[str, LocalPoolPlan], settings: Settings, scratch: Path) -> dict[str, ProcessSpec]:
    """`minReplicas` of each stage, and at least one. What only a cluster has is passed over."""
    programs = {}
    for name, pool in pools.items():
        place = {"BATCHYARD_POOL": name, "BATCHYARD_SHM_DIR": str(settings.shm_dir / name)}
        place["BATCHYARD_API_KEYS"] = ""  # a model's code has no use for them
        for stage in Stage:
            program = _role(stage, settings, scratch, pool.env | pool.spec.settings(stage) | place)
            for number in range(max(getattr(pool.spec, stage).min_replicas, 1)):
                programs[f"{name}-{stage}-{number}"] = program
    return programs


def _role(role: str, settings: Settings, scratch: Path, env: dict[str, str]) -> ProcessSpec:
    # Libraries leave files in the temporary folder, so it is one that goes when we do.
    common = {"BATCHYARD_REDIS_URL": settings.redis_url, "TMPDIR": str(scratch)}
    common["BATCHYARD_METRICS_DIR"] = str(scratch / "metrics")  # so the gateway serves those of all stages
    common["BATCHYARD_MONITOR_PORT"] = ""  # it asks for no key, and they cannot all have one port
    # -P: a file in the working folder must not stand in for a module of the same name.
    return ProcessSpec([sys.executable, "-P", "-m", "batchyard", role], env | common)
