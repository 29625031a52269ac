"""Opens a listening socket or checks a port, with errors that tell the user what to change."""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from batchyard.errors import SetupError


def listen(host: str, port: int, option: str = "--port") -> socket.socket:
    """Listen on a port, or raise `SetupError`. `option` is the flag or variable that sets the port."""
    with _as_setup_error(host, port, option):
        return socket.create_server((host, port), family=_family(host, port), backlog=2048)


def check_port(host: str, port: int) -> None:
    """Raise the `SetupError` that `listen` would raise.

    The check binds the port and never listens, since a client that waits for the port to open would take
    that for the server's start.
    """
    with _as_setup_error(host, port, "--port"), socket.socket(_family(host, port)) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # `create_server` sets both options.
        if probe.family == socket.AF_INET6:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        probe.bind((host, port))


def _family(host: str, port: int) -> socket.AddressFamily:
    return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]


@contextmanager
def _as_setup_error(host: str, port: int, option: str) -> Iterator[None]:
    try:
        yield
    except socket.gaierror as error:
        raise SetupError(f"cannot listen on {host}: {error.strerror}") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"port {port} is in use on {host}: choose another with {option}") from None
        raise SetupError(f"cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}") from None
