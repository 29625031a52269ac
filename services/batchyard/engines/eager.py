"""Plain torch: ready as soon as the weights are read, and the measure for every other engine."""

import itertools
from collections.abc import Mapping

import torch

from batchyard.engines.interface import Tensors


class EagerEngine:
    name = "torch"
    lanes = 1

    def __init__(
        self, networks: Mapping[str, torch.nn.Module], device: str, precision: str, threads: int
    ) -> None:
        torch.set_num_threads(threads)
        self._device = device
        self._dtype: torch.dtype = getattr(torch, precision)
        self._networks = torch.nn.ModuleDict(networks).eval().to(device, self._dtype)
        tensors = itertools.chain(self._networks.parameters(), self._networks.buffers())
        self.memory_bytes = sum(tensor.nbytes for tensor in tensors)

    def run(self, network: str, inputs: Tensors) -> Tensors:
        with torch.inference_mode():
            arguments = {name: self._place(torch.from_numpy(array)) for name, array in inputs.items()}
            outputs = self._networks[network](**arguments)
            return {
                name: (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()
                for name, tensor in outputs.items()
            }

    def _place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)
