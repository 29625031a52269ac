"""Real processes for tests, and ways to wait on them."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import psutil


def eventually(condition, seconds=120):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


_given = set()


def free_port():
    """Never the same twice, since the last may not have been taken yet."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            if (port := listener.getsockname()[1]) not in _given:
                _given.add(port)
                return port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(command, **options):
    """A process that is asked to stop at the end, and killed if it will not."""
    process = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, **options)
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
    """One that signs itself, for a name such as `DNS:localhost`. Returns its file and its key's."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj", "/CN=test"]
    command += ["-addext", f"subjectAltName={name}", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key
