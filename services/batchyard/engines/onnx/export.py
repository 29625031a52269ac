"""Exports networks to ONNX, and compares the graphs' answers and speed with eager torch."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from batchyard.engines.comparison import differing
from batchyard.engines.interface import Engine, Recipe, Tensors
from batchyard.engines.onnx import int8
from batchyard.engines.onnx.dispatch import engine_class
from batchyard.engines.onnx.export_store import ExportFolder, ExportResult
from batchyard.engines.pytorch.eager import EagerEngine
from batchyard.errors import describe

TIMING_ROUNDS = 5
TIMING_SECONDS = 3.0

Calls = Sequence[tuple[str, Tensors]]


def build(
    recipe: Recipe, draft: ExportFolder, threads: int, precision: str, reserve: Callable[[int], None]
) -> ExportResult:
    """Export each network into `draft`. `reserve` gets the graphs' size before they are written."""
    networks, samples = recipe.load(), recipe.samples()
    eager = EagerEngine(networks, "cpu", "float32", threads=1)
    reserve(eager.memory_bytes)
    for name, network in networks.items():
        outputs = list(eager.run(name, samples[name][0]))
        _export(network, samples[name], outputs, draft.graph(name))
        if precision == "int8":
            int8.quantize(draft.graph(name))
        elif precision == "bfloat16":
            from batchyard.engines.onnx import bfloat16  # OpenVINO is optional.

            bfloat16.convert(draft.graph(name), [*samples[name][0], *outputs])
    exported = engine_class(precision)(draft.graphs(networks), threads=1)
    # A trace can bake in a size or a branch, which shows only on shapes that it did not see.
    calls = [(name, sample) for name in networks for sample in samples[name][1:]]
    if fault := _find_fault(eager, exported, calls, precision):
        return ExportResult(fault=fault)
    if precision == "bfloat16":  # The export has to beat the engine that it would replace.
        eager = EagerEngine(recipe.load(precision), "cpu", precision, threads)
    # Each is timed as it runs under load: torch on all the threads, the export on one per batch.
    torch.set_num_threads(threads)
    return ExportResult(networks=tuple(networks), speedup=_speedup(eager, exported, calls))


class _Positional(torch.nn.Module):
    """Wraps a network for the tracer, which passes and takes tensors by position."""

    def __init__(self, network: torch.nn.Module, inputs: Sequence[str]) -> None:
        super().__init__()
        self.network = network
        self.inputs = inputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.network(**dict(zip(self.inputs, tensors, strict=True))).values())


def _export(network: torch.nn.Module, samples: Sequence[Tensors], outputs: list[str], graph: Path) -> None:
    traced = samples[0]
    graph.parent.mkdir(parents=True)
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), _plain_attention(network):
        torch.onnx.export(
            _Positional(network, list(traced)).eval(),
            tuple(map(torch.from_numpy, traced.values())),
            str(graph),
            input_names=list(traced),
            output_names=outputs,
            dynamic_axes={**_varying_axes(samples), **{name: {0: "items"} for name in outputs}},
            opset_version=18,
            dynamo=False,  # The tracer exports several times sooner, and its graph runs faster.
        )


@contextmanager
def _plain_attention(network: torch.nn.Module) -> Iterator[None]:
    """Use unfused attention, since the fused form exports with a slow check for NaN in every layer."""
    children: list[Any] = list(network.children())
    models = [child for child in children if hasattr(child, "set_attn_implementation")]
    before = [model.config._attn_implementation for model in models]
    for model in models:
        model.set_attn_implementation("eager")
    yield
    for model, implementation in zip(models, before, strict=True):
        model.set_attn_implementation(implementation)


def _varying_axes(samples: Sequence[Tensors]) -> Mapping[str, Mapping[int, str]]:
    """Name the dynamic axes. Those that always agree share a name, so the runtime can simplify more."""
    labels: dict[tuple[int, ...], str] = {}
    axes: dict[str, dict[int, str]] = {}
    for name in samples[0]:
        axes[name] = {0: "items"}
        for axis, sizes in enumerate(zip(*(sample[name].shape for sample in samples), strict=True)):
            if axis and len(set(sizes)) > 1:
                axes[name][axis] = labels.setdefault(sizes, f"size_{len(labels)}")
    return axes


def _find_fault(eager: Engine, exported: Engine, calls: Calls, precision: str) -> str | None:
    for network in dict(calls):
        samples = [inputs for name, inputs in calls if name == network]
        expected = [eager.run(network, inputs) for inputs in samples]
        try:
            found = [exported.run(network, inputs) for inputs in samples]
        except Exception as error:
            return f"the exported {network} network fails on other shapes: {describe(error)}"
        if name := differing(list(zip(found, expected, strict=True)), precision):
            return f"the exported {network} network gives other values for {name!r} than torch does"
    return None


def _speedup(eager: Engine, exported: Engine, calls: Calls) -> float:
    """Return torch's CPU time over the export's. Unlike wall time, it is steady on a busy machine."""
    rounds: list[list[float]] = []
    while len(rounds) < TIMING_ROUNDS and np.sum(rounds) < TIMING_SECONDS:
        rounds.append([_cpu_seconds(engine, calls) for engine in (eager, exported)])
    before, after = np.min(rounds, axis=0)
    return float(before / after)


def _cpu_seconds(engine: Engine, calls: Calls) -> float:
    start = time.process_time()
    for network, inputs in calls:
        engine.run(network, inputs)
    return time.process_time() - start
