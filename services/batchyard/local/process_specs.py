"""Builds the command and environment of each local process, as the operator's `manifests` builds pods."""

import hashlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from batchyard.errors import SetupError
from batchyard.local.planner import LocalPoolPlan
from batchyard.local.processes import ProcessSpec
from batchyard.messages import Stage
from batchyard.packages import indexes
from batchyard.settings import Settings

HOW_TO_GET_REDIS = (
    "Install it with `apt install redis-server` (Debian 12 or Ubuntu 24.04 and later), `dnf install valkey`, "
    "`brew install redis` or `conda install -c conda-forge redis-server`, "
    "or name a running one with --redis-url"
)


def redis(socket: Path) -> ProcessSpec:
    """Describe a Redis that only this user can reach, and that saves nothing to disk."""
    server = shutil.which("redis-server") or shutil.which("valkey-server")
    if server is None:
        raise SetupError(f"neither redis-server nor valkey-server is on PATH. {HOW_TO_GET_REDIS}")
    banner = subprocess.run([server, "--version"], capture_output=True, text=True, check=False).stdout
    if old := re.search(r"v=([1-6]\.[\d.]+)", banner):
        raise SetupError(f"{server} is version {old[1]}, and Batchyard needs 7 or newer. {HOW_TO_GET_REDIS}")
    options = {"port": 0, "unixsocket": socket, "save": "", "dir": socket.parent, "logfile": "redis.log"}
    arguments = [str(word) for name, value in options.items() for word in (f"--{name}", value)]
    return ProcessSpec([server, *arguments], {})


def gateway(settings: Settings, scratch: Path) -> ProcessSpec:
    address = {"BATCHYARD_HOST": settings.host, "BATCHYARD_PORT": str(settings.port)}
    if settings.grpc_port:
        address["BATCHYARD_GRPC_PORT"] = str(settings.grpc_port)
    return _batchyard_command("gateway", settings, scratch, address)


def stages(
    pools: Mapping[str, LocalPoolPlan],
    settings: Settings,
    scratch: Path,
    replicas: Mapping[tuple[str, Stage], int] | None = None,
) -> dict[str, ProcessSpec]:
    """Describe each stage's `minReplicas` processes, and any more that the autoscaler's `replicas` ask for.

    The fields of a pool that only make sense on a cluster are ignored.
    """
    specs, replicas = {}, replicas or {}
    for name, pool in pools.items():
        pool_env = {
            "BATCHYARD_POOL": name,
            "BATCHYARD_SHM_DIR": str(settings.shm_dir / name),
            "BATCHYARD_API_KEYS": "",  # A model's code has no use for the gateway's keys.
            "BATCHYARD_TEMPLATE": template(pool),
        }
        for stage in Stage:
            env, fewest = variables(pool) | pool.spec.settings(stage) | pool_env, pool.min_replicas(stage)
            spec = _batchyard_command(stage, settings, scratch, env)
            for number in range(max(fewest, replicas.get((name, stage), 0))):
                specs[process_name(name, stage, number)] = spec if number < fewest else _added_worker(spec)
    return specs


def installer(name: str, pool: LocalPoolPlan, scratch: Path) -> ProcessSpec:
    """Describe the process that installs a pool's packages. Its spec changes only if the result may."""
    own = {"BATCHYARD_POOL": name, "BATCHYARD_API_KEYS": "", "TMPDIR": str(scratch)}
    env = variables(pool) | own | {"BATCHYARD_PACKAGES": json.dumps(pool.spec.packages)}
    return ProcessSpec([sys.executable, "-P", "-m", "batchyard.packages"], env)


def template(pool: LocalPoolPlan) -> str:
    """Return the id in a process's reports, which tells those with these packages from earlier ones."""
    packages = "\n".join(pool.spec.packages)
    return packages and hashlib.sha256(packages.encode()).hexdigest()[:12]


def variables(pool: LocalPoolPlan) -> dict[str, str]:
    """Return a pool's variables, such that its choice of a package index overrides the shell's."""
    return indexes.with_uv_names(pool.env) if pool.spec.packages else pool.env


def process_name(pool: str, stage: Stage, number: int) -> str:
    return f"{pool}-{stage}-{number}"


def is_of_pool(spec: ProcessSpec, pool: str) -> bool:
    return spec.env.get("BATCHYARD_POOL") == pool


def metrics_dir(scratch: Path) -> Path:
    return scratch / "metrics"


def _added_worker(spec: ProcessSpec) -> ProcessSpec:
    """Describe a worker that the autoscaler has added.

    It is there to use one more core, so its libraries must not start a thread for every core. When it is
    removed, it may take as long as its items need. Its own supervisor still ends a call that hangs.
    """
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
    return replace(spec, env=threads | spec.env, grace_seconds=math.inf)


def _batchyard_command(role: str, settings: Settings, scratch: Path, env: dict[str, str]) -> ProcessSpec:
    common = {
        "BATCHYARD_REDIS_URL": settings.redis_url,
        # Libraries leave files in the temporary folder, so they get one that is removed at exit.
        "TMPDIR": str(scratch),
        # With one folder for all processes, the gateway serves the metrics of every stage.
        "BATCHYARD_METRICS_DIR": str(metrics_dir(scratch)),
        # The monitor port is off, because it asks for no key and the processes cannot share one port.
        "BATCHYARD_MONITOR_PORT": "",
    }
    # -P keeps a file in the working folder from shadowing a module of the same name.
    return ProcessSpec([sys.executable, "-P", "-m", "batchyard", role], env | common)
