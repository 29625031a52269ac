"""Opens a listening socket, with errors that tell the user what to change."""

import errno
import os
import socket

from batchyard.errors import SetupError


def listen(host: str, port: int, option: str = "--port") -> socket.socket:
    """Listen on a port, or raise `SetupError`. `option` is the flag or variable that sets the port."""
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family, backlog=2048)
    except socket.gaierror as error:
        raise SetupError(f"cannot listen on {host}: {error.strerror}") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"port {port} is in use on {host}: choose another with {option}") from None
        raise SetupError(f"cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}") from None
