"""From a pod to the command and environment of a process. Pure."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple


class Launch(NamedTuple):
    command: list[str]
    env: dict[str, str]


def expand(text, env):
    """`$(NAME)` and `$$`, as Kubernetes reads them."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", text)


def relocate(launch, root, mount_paths, address, services):
    """For a process whose mounts are under `root`, that shares its ports with the others and has no DNS."""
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
