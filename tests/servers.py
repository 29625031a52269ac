"""Starts real processes for tests, and waits for things to happen."""

import os
import random
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

import psutil


def eventually(condition, seconds=120):
    """Poll a condition, and return its first true value. Fail if there is none within `seconds`."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, f"still false after {seconds} s"
        time.sleep(0.02 if waited < 2 else 0.1)  # Fast polling would slow down a long load.
    return value


def find(folder, pattern):
    """Return the files and folders below `folder` whose names match, while a server may be deleting some.

    On Python 3.11, `Path.rglob` raises if a folder is deleted during the search.
    """
    return [
        Path(parent, name)
        for parent, folders, files in os.walk(folder)
        for name in (*folders, *files)
        if fnmatch(name, pattern)
    ]


def has_ended(process):
    """Return whether a process has gone. A zombie keeps its files and locks until its last thread exits."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True


@cache
def _own_ports():
    """Return an iterator over this xdist worker's share of the ports.

    The ports lie below those that the kernel assigns, so no other socket takes one by chance. Their order
    is random, so that two runs on one machine rarely choose the same port at once.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(12_000 + worker, 30_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
    return iter(random.SystemRandom().sample(ports, len(ports)))


def free_port():
    """Return an unused port. No port is returned twice, since its server may not be listening yet."""
    for port in _own_ports():
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("this process has used up its share of the ports")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(command, **options):
    """Run a command for the length of a `with` block. The options are those of `subprocess.Popen`."""
    process = subprocess.Popen(list(map(str, command)), **{"stdin": subprocess.DEVNULL} | options)
    with stopped_at_exit(process):
        yield process


@contextmanager
def stopped_at_exit(process):
    """Send SIGTERM to a process when the block ends. If it outlasts 30 s, kill it and fail the test."""
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()


@contextmanager
def running_redis(*options, port=None):
    port = port or free_port()
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    assert program, "these tests need Redis: `make test` installs it"
    command = [program, "--bind", "127.0.0.1", "--port", port, "--save", "", *options]
    with running(command, stdout=subprocess.DEVNULL):
        eventually(lambda: is_listening(port))
        yield f"redis://127.0.0.1:{port}/0"


def make_certificate(folder, name):
    """Make a self-signed certificate for a name such as `DNS:localhost`. Return its file and its key's."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj", "/CN=test"]
    command += ["-addext", f"subjectAltName={name}", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key
