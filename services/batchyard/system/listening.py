"""Opens a listening socket or checks a port, with errors that tell the user what to change."""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from batchyard.errors import SetupError


def listen(host: str, port: int, option: str = "--port") -> socket.socket:
    """Listen on a port, or raise `SetupError`. `option` is the flag or variable that sets the port.

    The host `::` means every address: those of IPv4, and those of IPv6 if the kernel has it.
    """
    with _as_setup_error(host, port, option):
        family, address = _resolve(host, port)
        return socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=address[0] == "::")


def check_port(host: str, port: int, option: str = "--port") -> None:
    """Raise the `SetupError` that `listen` would raise.

    The check binds the port and never listens, since a client that waits for the port to open would take
    that for the server's start.
    """
    with _as_setup_error(host, port, option):
        family, address = _resolve(host, port)
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # `create_server` sets both options.
            if family == socket.AF_INET6:
                probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, host != "::")
            probe.bind(address)


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[str, int]]:
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0], (host, port)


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
