"""BERT-base in lists of 32 texts, beside a bare torch loop and a one-process batcher."""

import itertools
import math
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import uvloop

from batchyard.system.hardware import usable_cpus
from benchmarks import checked_requests, corpus, load, processes, references, servers, stack
from benchmarks.cuda import checkpoints, host
from benchmarks.load import CheckedRequest
from benchmarks.scenario import ScenarioOptions, Target, print_row
from benchmarks.stack import Endpoint, Stack

LIST, CALLERS, COSINE = 32, 32, 0.999


class Speed(NamedTuple):
    rate: float
    """Texts a second."""
    busy: float

    def __str__(self) -> str:
        return f"{self.rate:,.0f} texts/s" + (
            "" if math.isnan(self.busy) else f", device {self.busy:.0%} busy"
        )


def run(options: ScenarioOptions) -> list[Target]:
    folder, seconds = checkpoints.folder("bert", options), options.size(6, 3)
    texts = corpus.texts()[: LIST * options.size(16, 2)]
    (vectors,) = references.vectors([folder], texts)
    lists = [slice(at, at + LIST) for at in range(0, len(texts), LIST)]
    asked = [checked_requests.of_text("text", texts[each], vectors[each], COSINE) for each in lists]
    lone = [checked_requests.of_text("text", *each, COSINE) for each in zip(texts, vectors, strict=True)]

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        bare = process.submit(_bare_loop, folder, [texts[each] for each in lists], seconds).result()
    print_row("bare torch loop", str(bare))
    with _batcher(folder) as batcher:
        _measure("one-process batcher", batcher, asked, lone, seconds)
    with _batchyard(options, workers=1, batch=32) as server:
        ours = _measure("Batchyard", server, asked, lone, seconds)
    workers = max(usable_cpus() // 4, 1)
    with _batchyard(options, workers, batch=256) as server:
        _measure(f"Batchyard, {workers} workers, maxSize 256", server, asked, lone, seconds)

    ratio = ours.rate / bare.rate
    targets = [Target("BERT-base in lists", f"{ratio:.2f} of the bare loop", "0.9", ratio >= 0.9)]
    if host.has_gpu():
        targets.append(Target("the device", f"{ours.busy:.0%} busy", "90%", ours.busy >= 0.9))
    return targets


def _bare_loop(folder: Path, lists: list[list[str]], seconds: float) -> Speed:
    """Each list is one batch, tokenised beforehand. Its vectors are brought back to the host."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.backends.cuda.enable_cudnn_sdp(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batches = [tokenizer(each, padding=True, truncation=True, return_tensors="pt") for each in lists]
    dtype = torch.float16 if host.has_gpu() else torch.float32
    model = transformers.AutoModel.from_pretrained(folder, dtype=dtype).to(host.device())

    @torch.inference_mode()
    def one_pass() -> int:
        for batch in batches:
            tokens = {name: each.to(model.device) for name, each in batch.items()}
            (model(**tokens)[0].float() * tokens["attention_mask"][..., None]).sum(1).cpu()
        return sum(map(len, lists))

    one_pass()
    done, started = 0, time.perf_counter()
    with host.sampling(host.utilisation) as busy:
        while (elapsed := time.perf_counter() - started) < seconds:
            done += one_pass()
    return Speed(done / elapsed, statistics.median(busy))


@contextmanager
def _batcher(folder: Path) -> Iterator[Endpoint]:
    port = servers.free_port()
    env = {"PEER_MODEL": "text-lists", "PEER_CHECKPOINT": str(folder), "PEER_PORT": str(port)}
    with servers.running(
        ["benchmarks.peers.batcher"], env | {"PEER_BATCH": "1", "PEER_WORKERS": "1"}
    ) as peer:
        server = Endpoint(port, peer)
        peer.wait(lambda: server.call("GET", "/openapi.json"))
        yield server


@contextmanager
def _batchyard(options: ScenarioOptions, workers: int, batch: int) -> Iterator[Stack]:
    spec = {"engine": "torch", "parameters": {"normalize": True}, "batching": {"maxSize": batch}}
    model = stack.model("text", checkpoints.source("bert", options), pinned=True, **spec)
    replicas = {"minReplicas": workers, "maxReplicas": workers}
    with stack.serving(stack.pool(preprocess=replicas, postprocess=replicas), model) as server:
        server.load("text")
        yield server


def _measure(
    name: str, server: Endpoint, asked: list[CheckedRequest], lone: list[CheckedRequest], seconds: float
) -> Speed:
    def flood(seconds: float) -> load.ClosedLoopResult:
        callers = CALLERS if host.has_gpu() else 2
        return uvloop.run(load.closed_loop(server.port, itertools.cycle(asked), seconds, 0, callers))

    flood(seconds / 2)
    roles = server.by_role() if isinstance(server, Stack) else {}
    before, started = {role: processes.cpu_seconds(each) for role, each in roles.items()}, time.perf_counter()
    with host.sampling(host.utilisation) as busy:
        speed = Speed(flood(seconds).rate * LIST, statistics.median(busy))
    elapsed = time.perf_counter() - started
    cores = [f"{role} {(processes.cpu_seconds(roles[role]) - before[role]) / elapsed:.1f}" for role in roles]
    server.send(*lone[:64])
    print_row(name, f"{speed}; a lone text in {load.percentile(server.send(*lone[:64]), 50) * 1000:.1f} ms")
    if cores:
        print_row("  cores in use", ", ".join(cores))
    return speed
