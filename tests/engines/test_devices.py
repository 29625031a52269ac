"""Checks the order in which a call on CUDA uses its streams, with fake streams on the CPU."""

from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch

from batchyard.engines.pytorch import devices


class Stream:
    def __init__(self, name, events):
        self.name, self._events = name, events

    def wait_stream(self, other):
        self._events.append(f"{self.name} waits for {other.name}")

    def synchronize(self):
        self._events.append(f"the host waits for {self.name}")


class FakeCuda(torch.overrides.TorchFunctionMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.events, self.current = [], "compute"
        monkeypatch.setattr(devices, "_copy_stream", lambda: Stream("copy", self.events))
        monkeypatch.setattr(torch.cuda, "default_stream", lambda: Stream("compute", self.events))
        monkeypatch.setattr(torch.cuda, "stream", self.on)

    @contextmanager
    def on(self, stream):
        self.current = stream.name
        yield
        self.current = "compute"

    def __torch_function__(self, function, _, arguments=(), options=None):
        if function is torch.Tensor.pin_memory:
            self.events.append("pin")
        elif function is torch.Tensor.to and options == {"non_blocking": True}:
            self.events.append(f"to {arguments[1]} on {self.current}")
        else:
            return function(*arguments, **options or {})
        return arguments[0]


def test_copies_have_their_own_stream_and_half_precision_stays_on_the_device(monkeypatch):
    def network(x):
        fake.events.append(f"{x.dtype} on {fake.current}")
        return {"y": 2 * x}

    with FakeCuda(monkeypatch) as fake:
        found = devices.Cuda(torch.float16).call(network, {"x": np.ones(2, np.float32)}, nullcontext())["y"]
    assert (found.tolist(), found.dtype) == ([2, 2], np.float32)
    assert fake.events == [
        "pin",
        "to cuda on copy",
        "compute waits for copy",
        "torch.float16 on compute",
        "the host waits for compute",
        "to cpu on copy",
        "the host waits for copy",
    ]


def test_after_an_error_the_host_waits_for_the_kernels_that_were_started(monkeypatch):
    with FakeCuda(monkeypatch) as fake, pytest.raises(ZeroDivisionError):
        devices.Cuda(torch.float16).call(lambda x: 1 / 0, {"x": np.ones(2)}, nullcontext())
    assert fake.events[-1] == "the host waits for compute"
