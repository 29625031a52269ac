"""Starts real processes for tests, and waits for things to happen."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import psutil


def eventually(condition, seconds=120):
    """Poll a condition, and return its first true value. Fail if there is none within `seconds`."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, f"still false after {seconds} s"
        time.sleep(0.02 if waited < 2 else 0.1)  # Fast polling would slow down a long load.
    return value


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


_ports_given_out = set()


def free_port():
    """Return an unused port. No port is returned twice, since its server may not be listening yet."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            if (port := listener.getsockname()[1]) not in _ports_given_out:
                _ports_given_out.add(port)
                return port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(command, **options):
    """Run a command for the length of a `with` block. The options are those of `subprocess.Popen`."""
    process = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, **options)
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
