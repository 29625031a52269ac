"""Measures a stack with MiniLM: its time to first answer, its memory after load, and its CPU when idle."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from benchmarks import hub, servers, stack
from benchmarks.checkpoints import MINILM
from benchmarks.processes import cpu_seconds, memory
from benchmarks.scenario import Target, print_row
from benchmarks.speed import comparison, contestants, workloads

MIB = 2**20
SCRIPT = """
import os, sys, torch
from transformers import AutoModel, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModel.from_pretrained(sys.argv[1])
with torch.inference_mode():
    model(**tokenizer("hello", return_tensors="pt"))[0].mean(1).tolist()
os._exit(0)
"""


def run(options: comparison.ComparisonOptions) -> list[Target]:
    return [*_when_idle(options), *_starts(min(options.rounds, 3))]


def _when_idle(options: comparison.ComparisonOptions) -> list[Target]:
    """Measure memory and idle CPU. The cache starts empty, so that infer has also had torch in its memory."""
    text, seconds = workloads.text(), 4 * options.seconds
    with (
        tempfile.TemporaryDirectory() as cache,
        contestants.serve_workload(text, {"BATCHYARD_CACHE_DIR": cache}) as running,
    ):
        contestants.from_stack(running, text).send(options.seconds)
        time.sleep(3)
        roles = running.by_role() | {"all": running.processes()}
        before = {role: cpu_seconds(each) for role, each in roles.items()}
        time.sleep(seconds)
        idle = {role: (cpu_seconds(each) - before[role]) / seconds for role, each in roles.items()}
        sizes = {role: memory(each) / MIB for role, each in roles.items()}
        gateway = roles["gateway"][0].memory_info().rss / MIB
    for role in roles:
        print_row(role, f"{sizes[role]:,.0f} MiB, {idle[role]:.2%} of a core")
    return [
        Target("idle, the whole stack", f"{idle['all']:.1%} of a core", "under 2%", idle["all"] < 0.02),
        Target("the gateway, resident", f"{gateway:.0f} MiB", "under 150", gateway < 150),
        Target("the whole stack", f"{sizes['all']:,.0f} MiB", "under 1,536", sizes["all"] < 1536),
    ]


def _starts(rounds: int) -> list[Target]:
    """Compare the time to a first answer, with an empty cache and a full one, with that of a bare script."""
    times: dict[str, list[float]] = {"a bare script": [], "the first start": [], "a later start": []}
    for _ in range(rounds):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", SCRIPT, hub.folder(MINILM)], check=True, capture_output=True)
        times["a bare script"].append(time.perf_counter() - started)
        with tempfile.TemporaryDirectory() as cache:
            times["the first start"].append(_first_answer(cache))
        times["a later start"].append(_first_answer(stack.ENV["BATCHYARD_CACHE_DIR"]))
    medians = {name: statistics.median(each) for name, each in times.items()}
    script = medians.pop("a bare script")
    return [
        Target(
            f"{name} / a bare script",
            f"{took / script:.2f} ({took:.1f} s / {script:.1f} s)",
            "at most 1.5",
            took <= 1.5 * script,
        )
        for name, took in medians.items()
    ]


def _first_answer(cache: str) -> float:
    port, text = servers.free_port(), workloads.text()
    with tempfile.TemporaryDirectory() as folder, httpx.Client(timeout=120, trust_env=False) as client:
        Path(folder, "text.yaml").write_text(stack.as_yaml(text.resource))
        url, started = f"http://127.0.0.1:{port}/models/text", time.perf_counter()
        with servers.running(
            ["batchyard", "serve", folder, "--port", str(port)], {"BATCHYARD_CACHE_DIR": cache}
        ) as program:
            program.wait(lambda: client.post(url, json={"inputs": "hello"}).is_success)
            return time.perf_counter() - started
