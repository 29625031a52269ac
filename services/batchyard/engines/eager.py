"""Plain torch: ready as soon as the weights are read, and the measure for every other engine."""

import itertools
import logging
import threading
from collections.abc import Mapping

import torch

from batchyard.engines.devices import Cpu, Cuda
from batchyard.engines.interface import Tensors

log = logging.getLogger(__name__)


class EagerEngine:
    name = "torch"
    is_warming = False

    def __init__(
        self, networks: Mapping[str, torch.nn.Module], device: str, precision: str, threads: int
    ) -> None:
        torch.set_num_threads(threads)
        dtype: torch.dtype = getattr(torch, precision)
        self.device = Cuda(dtype) if device == "cuda" else Cpu(dtype)
        if dtype is torch.bfloat16 and not self.device.has_bfloat16:
            log.warning(
                "this %s has no bfloat16 instructions, so that precision will be slow", device.upper()
            )
        self.networks = _moved(torch.nn.ModuleDict(networks).eval(), device, dtype)
        self.lanes = self.device.lanes
        self.turn = threading.Lock()
        """Held while a network runs, since some change their own state as they do."""
        tensors = itertools.chain(self.networks.parameters(), self.networks.buffers())
        self.memory_bytes = sum(tensor.nbytes for tensor in tensors)

    def run(self, network: str, inputs: Tensors) -> Tensors:
        return self.device.call(self.networks[network], inputs, self.turn)


def _moved(networks: torch.nn.ModuleDict, device: str, dtype: torch.dtype) -> torch.nn.ModuleDict:
    """Rotary frequencies stay in float32: rounded, their error would grow with a token's position."""
    exact = [
        (module, name, buffer)
        for module in networks.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if "inv_freq" in name
    ]
    networks.to(device, dtype)
    for module, name, buffer in exact:
        setattr(module, name, buffer.to(device))
    return networks
