"""`batchyard-operator` as a process, with kopf running. Its API server never answers."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest

from tests.servers import eventually, free_port, is_listening, running

PROGRAM = """
from batchyard_operator import handlers, loop, main
handlers.LIVENESS = {url!r}
loop.STUCK_SECONDS = {stuck_seconds}
main.main()
"""


@contextmanager
def operator(folder, redis_url, stuck_seconds):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        kubeconfig = {
            "clusters": [
                {"name": "a", "cluster": {"server": f"http://127.0.0.1:{refusing.getsockname()[1]}"}}
            ],
            "users": [{"name": "a", "user": {"token": "test"}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "current-context": "a",
        }
        (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
        env = {
            "PATH": os.environ["PATH"],
            "KUBECONFIG": str(folder / "kubeconfig"),
            "POD_ID": "test",
            "BATCHYARD_NAMESPACE": "team",
            "BATCHYARD_REDIS_URL": redis_url,
            "BATCHYARD_REDIS_SECRET": "redis",
            "BATCHYARD_SHM_CLAIM": "shm",
            "BATCHYARD_POOL_DEFAULTS": '{"image": "batchyard:1"}',
        }
        port = free_port()
        url = f"http://127.0.0.1:{port}/healthz"
        program = PROGRAM.format(url=url, stuck_seconds=stuck_seconds)
        with running([sys.executable, "-c", program], env=env) as process:
            eventually(lambda: is_listening(port))
            yield process, url


@pytest.mark.parametrize(("stuck_seconds", "status"), [(120, 200), (-1, 500)])
def test_liveness_follows_the_loop_and_sigterm_ends_it(tmp_path, redis_url, stuck_seconds, status):
    with operator(tmp_path, redis_url, stuck_seconds) as (process, url):
        assert httpx.get(url, trust_env=False).status_code == status
    assert process.returncode == 0


def test_missing_settings_are_named_without_a_traceback():
    command = [sys.executable, "-c", "from batchyard_operator.main import main; main()"]
    result = subprocess.run(command, env={}, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("batchyard-operator: BATCHYARD_NAMESPACE: Field required")
