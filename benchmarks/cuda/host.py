"""Watches the device from outside the stack. In a rehearsal, the infer process's memory stands in for it."""

import os
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from benchmarks import processes
from benchmarks.stack import Stack

GIB = 2**30


def device() -> str:
    return os.environ["BATCHYARD_DEVICE"]


def has_gpu() -> bool:
    return device() == "cuda"


def query_gpu(field: str) -> str:
    command = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def device_memory(stack: Stack) -> int:
    """Return the bytes in use on the whole GPU, so nothing else may run there during the check."""
    if has_gpu():
        return int(query_gpu("memory.used")) * 2**20
    return processes.memory([stack.replicas("infer")[0].worker])


def utilisation() -> float:
    """Return the share of the last moment in which a kernel ran, or NaN in a rehearsal."""
    return int(query_gpu("utilization.gpu")) / 100 if has_gpu() else float("nan")


@contextmanager
def sampling(read: Callable[[], float], every: float = 0.2) -> Iterator[list[float]]:
    """Call `read` on a thread while the block runs, and collect what it returns."""
    samples, done = [read()], threading.Event()

    def collect() -> None:
        while not done.wait(every):
            samples.append(read())

    thread = threading.Thread(target=collect)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
