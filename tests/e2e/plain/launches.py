"""Turns a pod into the command and environment of a process. It does no I/O."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple


class Launch(NamedTuple):
    command: list[str]
    env: dict[str, str]


def expand(text, env):
    """Expand `$(NAME)` and `$$` as Kubernetes does."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", text)


def relocate(launch, root, mount_paths, address, services):
    """Rewrite paths and addresses for a process that has mounts under `root`, shared ports and no DNS."""
    tops = {PurePosixPath(each).parts[:2] for each in mount_paths}

    def moved(text):
        if text == "0.0.0.0":
            return address
        if PurePosixPath(text).parts[:2] in tops:
            return f"{root}{text}"
        return re.sub(r"(?<=://)[\w.-]+", lambda host: services.get(host[0], host[0]), text)

    command = [moved(each) for each in launch.command]
    if command[0] == "redis-server":
        command += ["--bind", address]
    return Launch(command, {name: moved(value) for name, value in launch.env.items()})
