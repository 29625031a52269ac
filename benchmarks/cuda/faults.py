"""Out of memory, a device-side assert and evictions, beside a model that must go on answering."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from benchmarks import stack
from benchmarks.cuda import answers, checkpoints, client, host
from benchmarks.scenario import ScenarioOptions, Target
from benchmarks.stack import Stack

MIB = 2**20


def run(options: ScenarioOptions) -> list[Target]:
    models = [
        stack.model(name, checkpoints.source(name, options), engine="torch") for name in ("bert", "clip")
    ]
    models += [
        stack.custom(name.lower(), name, "Number", {}, module="device_faults")
        for name in ("Allocating", "Filling", "Indexing")
    ]
    with stack.serving(stack.pool(cache={"maxModels": 2}), *models) as server:
        return client.run_checks((full_device, out_of_memory, evictions, device_assert), server, options)


def _bert_answers(server: Stack, options: ScenarioOptions, when: str) -> Target:
    return replace(answers.embeds(server, options, "bert", "bert"), subject=f"bert {when}")


def _infer_pid(server: Stack) -> int:
    return server.replicas("infer")[0].worker.pid


def full_device(server: Stack, options: ScenarioOptions) -> list[Target]:
    """This runs first, so that the infer process has yet to make its threads' cuBLAS handles."""
    server.load("bert")
    client.answer(server, "filling", 0)
    return [_bert_answers(server, options, "after a neighbour has filled the device")]


def out_of_memory(server: Stack, options: ScenarioOptions) -> list[Target]:
    before, shares = _infer_pid(server), list(range(30, 38))
    found = client.answer(server, "allocating", shares)
    reply = client.post(server, "allocating", 200)
    is_refused = reply.is_server_error and "memory" in reply.text and _infer_pid(server) == before
    return [
        Target("a batch that is too large", f"answered {found}", "every item answered", found == shares),
        Target("an item that is too large", client.describe(reply), "an error, and no restart", is_refused),
        _bert_answers(server, options, "after that"),
    ]


def evictions(server: Stack, options: ScenarioOptions) -> list[Target]:
    """CLIP is used and then evicted by two models that hold nothing, three times over."""
    loaded, evicted = [], []
    for _ in range(3):
        client.answers(server, "clip", checkpoints.photos())
        loaded.append(host.device_memory(server))
        weights = server.info("clip")["memory_bytes"]
        for model in ("indexing", "allocating"):
            client.answer(server, model, 0)
        time.sleep(1)
        evicted.append(host.device_memory(server))
    freed, growth = min(a - b for a, b in zip(loaded, evicted, strict=True)), evicted[-1] - evicted[0]
    measured = f"at least {freed // MIB} MiB freed of {weights // MIB} MiB, and {growth // MIB} MiB of growth"
    least = 0.95 * weights if host.has_gpu() else 1  # on a CPU, weights that were never read took no memory
    is_met = freed >= least and growth <= 64 * MIB
    return [Target("evictions", measured, "the weights freed, and at most 64 MiB of growth", is_met)]


def device_assert(server: Stack, options: ScenarioOptions) -> list[Target]:
    server.load("bert")
    server.load("indexing")
    before, started = _infer_pid(server), time.perf_counter()
    with ThreadPoolExecutor(4) as callers:
        replies = [callers.submit(client.post, server, "indexing", index) for index in (2, 99, 3)]
        neighbour = callers.submit(_bert_answers, server, options, "during a device-side assert")
    two, bad, three = (each.result() for each in replies)
    has_restarted = _infer_pid(server) != before
    measured = f"{client.describe(bad)}; the others got {two.text:.80} and {three.text:.80}"
    measured += f"; {'a' if has_restarted else 'no'} restart; {time.perf_counter() - started:.0f} s"
    is_met = bad.is_error and (two.text, three.text) == ("4", "9") and has_restarted == host.has_gpu()
    return [Target("a device-side assert", measured, "only the bad item fails", is_met), neighbour.result()]
