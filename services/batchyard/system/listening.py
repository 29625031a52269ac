"""Opens a port."""

import errno
import os
import socket

from batchyard.errors import SetupError


def listen(host: str, port: int, option: str = "--port") -> socket.socket:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family, backlog=2048)
    except socket.gaierror as error:
        raise SetupError(f"cannot listen on {host}: {error.strerror}") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"port {port} is in use on {host}: choose another with {option}") from None
        raise SetupError(f"cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}") from None
