"""Packs the GPU check for an x86-64 Linux host that has no network.

The host must have Python 3.12 and the packages in `ON_THE_HOST`. The bundle brings Batchyard, the locked
versions of its other dependencies, and this machine's Redis.
"""

import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Container, Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.paths import ROOT

ARCHIVE = ROOT / "build" / "batchyard-cuda.tar.gz"
MOST_BYTES = 64 * 2**20
PYTHON = "3.12"
PLATFORMS = [f"manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "_2_17", "2014", "1")]

NEEDED = ("batchyard", "httpx", "peft", "psutil")
ON_THE_HOST = {"torch", "numpy", "scipy", "scikit-learn", "scikit-image"}
UNUSED = {"onnx", "onnxruntime", "boto3", "hf-xet", "obstore", "skops", "uv", "zstandard"}
UNUSED |= {"grpcio", "grpcio-health-checking"}
"""These serve CPU engines, tabular files, remote sources, a pool's packages and gRPC.

The check uses none of those, and they do not fit.
"""

REDIS_LAUNCHER = """#!/bin/sh
lib=$(dirname "$0")/../lib
exec "$lib/ld-linux-x86-64.so.2" --library-path "$lib" "$lib/redis-server" "$@"
"""


def bundled_packages() -> set[str]:
    return with_dependencies(NEEDED, ON_THE_HOST | UNUSED)


def with_dependencies(packages: Iterable[str], left_out: Container[str] = ()) -> set[str]:
    """Return the packages and all that they require, except `left_out` and what only those require."""
    seen: set[tuple[str, str]] = set()
    waiting = [(name, "") for name in packages]
    while waiting:
        name, extra = entry = waiting.pop()
        if entry in seen or name in left_out:
            continue
        seen.add(entry)
        for each in map(Requirement, metadata.requires(name) or ()):
            if not each.marker or each.marker.evaluate({"python_version": PYTHON, "extra": extra}):
                waiting += [(canonicalize_name(each.name), wanted) for wanted in ("", *each.extras)]
    return {name for name, _ in seen}


def add_packages(folder: Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    pip += ["--target", str(folder), "--constraint", str(ROOT / "requirements.lock")]
    pip += ["--only-binary=:all:", f"--python-version={PYTHON}", *(f"--platform={p}" for p in PLATFORMS)]
    subprocess.run([*pip, str(ROOT), *sorted(bundled_packages() - {"batchyard"})], check=True)


def add_redis(folder: Path) -> None:
    """Copy Redis with its libraries and their loader, so that the host's C library does not matter."""
    server = shutil.which("redis-server") or shutil.which("valkey-server")
    if server is None:
        sys.exit("Neither redis-server nor valkey-server is on PATH: run `make redis`.")
    (folder / "lib").mkdir()
    shutil.copy(server, folder / "lib" / "redis-server")
    linked = subprocess.run(["ldd", server], capture_output=True, text=True, check=True).stdout
    for library in re.findall(r"(/\S+) \(0x", linked):
        shutil.copy(library, folder / "lib")
    (folder / "bin").mkdir()
    (folder / "bin" / "redis-server").write_text(REDIS_LAUNCHER)
    (folder / "bin" / "redis-server").chmod(0o755)


def _without_bytecode(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if "__pycache__" in member.name else member


def main() -> None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        sys.exit("The bundle takes this machine's Redis, so it must be made on x86-64 Linux.")
    ARCHIVE.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as vendor:
        add_packages(Path(vendor, "python"))
        add_redis(Path(vendor))
        with tarfile.open(ARCHIVE, "w:gz", compresslevel=6) as archive:
            archive.add(vendor, "batchyard-cuda/vendor")
            for name in ("Makefile", "scripts/check-cuda", "benchmarks"):
                archive.add(ROOT / name, f"batchyard-cuda/{name}", filter=_without_bytecode)
    size = ARCHIVE.stat().st_size
    print(f"{ARCHIVE.relative_to(ROOT)}: {size / 2**20:.1f} MiB")
    if size > MOST_BYTES:
        sys.exit(f"That is over the limit of {MOST_BYTES // 2**20} MiB.")


if __name__ == "__main__":
    main()
