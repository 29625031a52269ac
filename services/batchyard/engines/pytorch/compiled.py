"""Compiles a model with `torch.compile` in the background, one bucket of shapes at a time."""

import gc
import logging
import queue
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, cached_property, partial

import torch

from batchyard.engines.comparison import differing
from batchyard.engines.interface import Recipe, Tensors
from batchyard.engines.pytorch import buckets
from batchyard.engines.pytorch.buckets import Bucket
from batchyard.engines.pytorch.devices import Network, NetworkLock
from batchyard.engines.pytorch.eager import EagerEngine
from batchyard.errors import describe

log = logging.getLogger(__name__)

CALLS_TO_COMPILE = 3
"""The calls that a bucket needs before it is compiled. A rare shape is not worth a minute of CPU."""
MOST_BUCKETS = 64

Key = tuple[str, Bucket]
CompileJob = Callable[["CompiledEngine"], None]


class CompiledEngine:
    """Runs a call compiled if its bucket of shapes is ready, and on eager torch otherwise.

    Batch threads call `run`, and never wait for the compiler, which has its own thread. A bucket is used only
    after its outputs have matched eager torch. If compilation fails, the model stays on eager torch.
    """

    def __init__(self, eager: EagerEngine, model: str, recipe: Recipe, precision: str) -> None:
        self.concurrency, self.memory_bytes = eager.concurrency, eager.memory_bytes
        self._eager, self._model, self._precision = eager, model, precision
        self._lock = threading.Lock()
        self._calls: Counter[Key] = Counter()
        self._ready: set[Key] = set()
        self._longest = self._scheduled = self._pending_jobs = 0
        self._has_failed = False
        self._schedule(partial(CompiledEngine._warm, recipe=recipe))

    @property
    def name(self) -> str:
        return "compile" if self._ready and not self._has_failed else "torch"

    @property
    def is_warming(self) -> bool:
        return bool(self._pending_jobs)

    def run(self, network: str, inputs: Tensors) -> Tensors:
        bucket, failure = buckets.bucket_of(inputs, self._longest), None
        if bucket and (network, bucket) in self._ready and not self._has_failed:
            try:
                return self._run_compiled(network, inputs, bucket, self._eager.lock)
            except torch.OutOfMemoryError:
                pass  # The call may fit without its padding.
            except Exception as error:
                failure = describe(error)
        outputs = self._eager.run(network, inputs)
        if failure:  # Eager torch succeeded, so the inputs were not at fault.
            self._give_up(failure)
        self._longest = max(self._longest, buckets.tokens_of(inputs))
        if bucket and self._is_due((network, bucket)):
            self._schedule(partial(CompiledEngine._compile, network=network, inputs=inputs, bucket=bucket))
        return outputs

    @cached_property
    def _compiled(self) -> dict[str, Network]:
        compile_ = partial(
            torch.compile,
            dynamic=False,
            isolate_recompiles=True,  # Otherwise all models of one class would share the limit.
            recompile_limit=2 * MOST_BUCKETS,
            options={"compile_threads": 1},  # Otherwise torch starts a process for each of the host's cores.
        )
        return {name: compile_(network) for name, network in self._eager.networks.items()}

    def _run_compiled(self, network: str, inputs: Tensors, bucket: Bucket, lock: NetworkLock) -> Tensors:
        outputs = self._eager.device.call(self._compiled[network], buckets.fill(inputs, bucket), lock)
        items = len(next(iter(inputs.values())))
        return {name: each[:items] for name, each in outputs.items()}

    def _is_due(self, key: Key, calls: int = 1) -> bool:
        """Count calls of a bucket, and return True exactly once, when it should be compiled."""
        with self._lock:
            if self._has_failed or self._scheduled == MOST_BUCKETS or self._calls[key] >= CALLS_TO_COMPILE:
                return False
            self._calls[key] += calls
            if self._calls[key] < CALLS_TO_COMPILE:
                return False
            self._scheduled += 1
            return True

    def _warm(self, recipe: Recipe) -> None:
        """Compile each network for a single item, before any request arrives."""
        for network, samples in recipe.samples().items():
            self._longest = max(self._longest, *map(buckets.tokens_of, samples))
            bucket = buckets.bucket_of(samples[1], self._longest)
            if bucket and self._is_due((network, bucket), CALLS_TO_COMPILE):
                self._compile(network, samples[1], bucket)

    def _compile(self, network: str, inputs: Tensors, bucket: Bucket) -> None:
        expected = self._eager.run(network, inputs)
        no_lock = nullcontext()  # No caller should wait for the compiler.
        padded = self._run_compiled(network, inputs, bucket, no_lock)
        found = {name: each[tuple(map(slice, expected[name].shape))] for name, each in padded.items()}
        if name := differing([(found, expected)], self._precision):
            log.info("%s stays on torch for %s: compiled, %r differs", self._model, dict(bucket.shapes), name)
        else:
            self._ready.add((network, bucket))

    def _give_up(self, why: str) -> None:
        self._has_failed = True
        log.warning("%s runs on eager torch, since torch.compile failed: %s", self._model, why[:500])

    def _schedule(self, job: CompileJob) -> None:
        with self._lock:
            self._pending_jobs += 1
        _compile_queue().put((weakref.ref(self), job))

    def run_job(self, job: CompileJob) -> None:
        """Run one job on the compile thread. This method never raises."""
        try:
            if not self._has_failed:
                job(self)
        except torch.OutOfMemoryError:
            log.warning("%s had no memory to compile a shape, which stays on torch", self._model)
        except Exception as error:
            self._give_up(describe(error))
        finally:
            with self._lock:
                self._pending_jobs -= 1


@cache
def _compile_queue() -> "queue.SimpleQueue[tuple[weakref.ref[CompiledEngine], CompileJob]]":
    """Start the one thread that compiles for all models. It drops the jobs of evicted models."""
    jobs: queue.SimpleQueue[tuple[weakref.ref[CompiledEngine], CompileJob]] = queue.SimpleQueue()

    def run_job(reference: weakref.ref[CompiledEngine], job: CompileJob) -> None:
        if engine := reference():
            engine.run_job(job)

    def work() -> None:
        while True:
            run_job(*jobs.get())
            if jobs.empty():
                gc.collect()  # The compiler's reference cycles may hold a model that was evicted meanwhile.

    threading.Thread(target=work, name="compile", daemon=True).start()
    return jobs
