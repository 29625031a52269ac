"""Copies a call's arrays to the device, runs the network, and copies the results back."""

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

import torch

from batchyard.engines.interface import Tensors

Network = Callable[..., Mapping[str, torch.Tensor]]
NetworkLock = AbstractContextManager[object]
"""A lock that is held while a network runs, and not while its tensors are copied."""


class Cpu:
    concurrency = 1

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    @property
    def has_bfloat16(self) -> bool:
        found = torch.cpu.get_capabilities()
        return any(found.get(each) for each in ("avx512_bf16", "amx_bf16", "bf16"))

    @torch.inference_mode()
    def call(self, network: Network, inputs: Tensors, lock: NetworkLock) -> Tensors:
        arguments = {name: _cast(torch.from_numpy(each), self.dtype) for name, each in inputs.items()}
        with lock:
            outputs = network(**arguments)
        return {name: _cast(each, torch.float32).numpy() for name, each in outputs.items()}


class Cuda:
    """Runs calls on a GPU, so that one batch's tensors are copied while another batch computes.

    All calls compute in turn on the default stream. Each thread copies on its own stream.
    """

    concurrency = 2

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        # cuDNN's attention makes a plan for each new shape on each thread, and the shapes of texts vary.
        torch.backends.cuda.enable_cudnn_sdp(False)

    @property
    def has_bfloat16(self) -> bool:
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))

    @torch.inference_mode()
    def call(self, network: Network, inputs: Tensors, lock: NetworkLock) -> Tensors:
        copying, computing = _copy_stream(), torch.cuda.default_stream()
        # torch caches pinned buffers, and reuses one when its copy has finished.
        with torch.cuda.stream(copying):
            pinned = {name: torch.from_numpy(each).pin_memory() for name, each in inputs.items()}
            arguments = {name: each.to("cuda", non_blocking=True) for name, each in pinned.items()}
        with lock:
            computing.wait_stream(copying)
            try:
                outputs = network(**{name: _cast(each, self.dtype) for name, each in arguments.items()})
                outputs = {name: _cast(each, torch.float32) for name, each in outputs.items()}
            # Without this wait after an error, the arguments' memory could be reused while a kernel reads it.
            finally:
                computing.synchronize()
        with torch.cuda.stream(copying):
            results = {name: each.to("cpu", non_blocking=True) for name, each in outputs.items()}
        copying.synchronize()
        return {name: each.numpy() for name, each in results.items()}


_threads = threading.local()


def _copy_stream() -> torch.cuda.Stream:
    if not hasattr(_threads, "stream"):
        _threads.stream = torch.cuda.Stream()
    stream: torch.cuda.Stream = _threads.stream
    return stream


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
