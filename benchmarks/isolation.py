"""Runs a benchmark with loopback as its only network, where Linux allows that."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_MARK = "BENCHMARK_SEALED"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def is_isolated() -> bool:
    return _MARK in os.environ


def isolate() -> None:
    """Starts this program again in namespaces of its own, which also end all that it leaves running."""
    if is_isolated():
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        return
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_VERBOSITY": "error"}  # it warns of being offline
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    unshare += ["--map-root-user"] if os.geteuid() else []
    if shutil.which("unshare") and subprocess.run([*unshare, "true"], capture_output=True).returncode == 0:
        os.execvpe("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]], os.environ | {_MARK: "1"})
    print("Namespaces are not allowed here, so the servers run on this machine's own network.")
