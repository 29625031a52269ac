"""Runs networks on eager torch, which is ready first and is the reference for the other engines."""

import itertools
import logging
from collections.abc import Mapping

import torch

from batchyard.engines.device_lock import DeviceLock
from batchyard.engines.interface import Tensors
from batchyard.engines.pytorch.devices import Cpu, Cuda

log = logging.getLogger(__name__)


class EagerEngine:
    name = "torch"
    is_warming = False

    def __init__(
        self, networks: Mapping[str, torch.nn.Module], device: str, precision: str, threads: int
    ) -> None:
        """Move the networks, which were loaded in `precision`, to the device."""
        torch.set_num_threads(threads)
        dtype: torch.dtype = getattr(torch, precision)
        self.device = Cuda(dtype) if device == "cuda" else Cpu(dtype)
        if dtype is torch.bfloat16 and not self.device.has_bfloat16:
            log.warning(
                "this %s has no bfloat16 instructions, so that precision will be slow", device.upper()
            )
        self.networks = torch.nn.ModuleDict(networks).eval().to(device)
        self.concurrency, self.precision = self.device.concurrency, precision
        self.lock = DeviceLock()
        """The lock is held while a network runs, since some networks change their own state as they run."""
        tensors = itertools.chain(self.networks.parameters(), self.networks.buffers())
        self.memory_bytes = sum(tensor.nbytes for tensor in tensors)

    def run(self, network: str, inputs: Tensors) -> Tensors:
        return self.device.call(self.networks[network], inputs, self.lock)
