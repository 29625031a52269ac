"""Tests the check of the gateway's port with which `batchyard serve` starts."""

import socket

import pytest

from batchyard.errors import SetupError
from batchyard.system.listening import check_port, listen
from tests.servers import free_port

HOST = "127.0.0.1"


def test_the_check_never_listens_since_a_waiting_client_would_take_it_for_the_gateway(monkeypatch):
    listeners = []
    monkeypatch.setattr(socket.socket, "listen", lambda self, *_: listeners.append(self))
    check_port(HOST, free_port())
    assert not listeners


def test_a_port_fails_the_check_while_its_server_runs_and_passes_as_soon_as_it_stops():
    port = free_port()
    with listen(HOST, port) as server, socket.create_connection((HOST, port)):
        server.accept()[0].close()  # The side that closes first keeps the port in TIME_WAIT.
        with pytest.raises(SetupError, match=f"port {port} is in use"):
            check_port(HOST, port)
    check_port(HOST, port)
