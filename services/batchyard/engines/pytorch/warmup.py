"""Runs a newly loaded model on its sample inputs, before it is reported as ready.

A GPU's first calls load kernels and create library handles, which no caller should wait for. The same calls
show whether the model's activations fit in float16.
"""

import logging
from contextlib import ExitStack

import torch

from batchyard.engines.interface import Recipe
from batchyard.engines.pytorch.eager import EagerEngine

log = logging.getLogger(__name__)

FLOAT16_LIMIT = torch.finfo(torch.float16).max / 2
"""The largest activation that the samples may cause. The other half of the range is left for real inputs."""


def warm_engine(name: str, recipe: Recipe, device: str, precision: str, threads: int) -> EagerEngine:
    """Load and warm up a model. `auto` means float16, or a wider range if the model needs one."""
    first = "float16" if precision == "auto" else precision
    engine = EagerEngine(recipe.load(first), device, first, threads)
    if _run_samples(engine, recipe) or precision != "auto":
        return engine
    wider = "bfloat16" if engine.device.has_bfloat16 else "float32"
    log.info("%s runs in %s, because its activations are too large for float16", name, wider)
    del engine  # The device may not have room for both copies.
    return warm_engine(name, recipe, device, wider, threads)


def _run_samples(engine: EagerEngine, recipe: Recipe) -> bool:
    """Run every sample, and return whether the float16 values around each layer stayed within the limit."""
    peaks: list[torch.Tensor] = []

    def note_peaks(_: torch.nn.Module, inputs: tuple[object, ...], output: object) -> None:
        for each in (*inputs[:1], output):
            if isinstance(each, torch.Tensor) and each.dtype is torch.float16 and each.numel():
                peaks.append(each.abs().amax())

    with ExitStack() as hooks:
        for module in engine.networks.modules():
            # Only layers with weights are watched. Others may build masks, which hold the lowest value.
            if not any(module.children()) and list(module.parameters()):
                hooks.enter_context(module.register_forward_hook(note_peaks))
        for network, samples in recipe.samples().items():
            for sample in samples:
                engine.run(network, sample)
    return not peaks or bool(torch.stack(peaks).amax() <= FLOAT16_LIMIT)
