"""Runs a benchmark with the loopback interface as its only network, where Linux allows that."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_ISOLATED_VARIABLE = "BENCHMARK_ISOLATED"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def is_isolated() -> bool:
    return _ISOLATED_VARIABLE in os.environ


def isolate() -> None:
    """Restart this program in its own network and process namespaces.

    The restarted program calls this again, which brings its loopback interface up. When it exits, the kernel
    kills every process that it left running.
    """
    if is_isolated():
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        return
    # The hub's client would otherwise warn that it is offline.
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_VERBOSITY": "error"}
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    unshare += ["--map-root-user"] if os.geteuid() else []
    if shutil.which("unshare") and subprocess.run([*unshare, "true"], capture_output=True).returncode == 0:
        os.execvpe(
            "unshare", [*unshare, sys.executable, *sys.orig_argv[1:]], os.environ | {_ISOLATED_VARIABLE: "1"}
        )
    print("Namespaces are not allowed here, so the servers run on this machine's own network.")
