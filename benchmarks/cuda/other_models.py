"""Fine-tunes, the library path and torch files, each of which reaches the device through code of its own."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks import adapters, checked_requests, load, references, stack, stand_ins
from benchmarks.adapters import Lora
from benchmarks.cuda import answers, checkpoints, client, expected
from benchmarks.scenario import ScenarioOptions, Target
from benchmarks.stack import Stack

SHAPES = Lora(), Lora(), Lora(4, ("key", "value")), Lora(16, ("query", "output.dense"))
"""Two adapters are alike, and the others differ in rank and targets, so that a mixed call needs padding."""
FILES = {"exported": "network.pt2", "scripted": "network.pt"}
WIDTH = 64


def run(options: ScenarioOptions) -> list[Target]:
    spec = {
        "base": checkpoints.source("bert", options),
        "engine": "torch",
        "batching": {"maxWaitMilliseconds": 200},
    }
    models = [stack.model(name, f"file://{folder}", **spec) for name, folder in _adapters(options).items()]
    models += [
        stack.model("library-bert", checkpoints.source("library-bert", options)),
        stack.model(
            "library-resnet", checkpoints.source("library-resnet", options), parameters={"top_k": 1000}
        ),
    ]
    folder = stand_ins.built(_torch_files)
    models += [stack.model(name, f"file://{folder / file}") for name, file in FILES.items()]
    with stack.serving(stack.pool(), *models) as server:
        return client.run_checks((fine_tunes, library_path, torch_files), server, options)


def _adapters(options: ScenarioOptions) -> dict[str, Path]:
    folders = adapters.of_base(checkpoints.folder("bert", options), SHAPES)
    return {f"tuned-{number}": folder for number, folder in enumerate(folders)}


def fine_tunes(server: Stack, options: ScenarioOptions) -> list[Target]:
    """Send one text at a time to all the adapters, so that any batch of several texts mixes adapters."""
    folders, texts = _adapters(options), checked_requests.short_texts()[:8]
    wanted = references.fine_tune_answers(checkpoints.folder("bert", options), list(folders.values()), texts)
    for name in folders:
        server.load(name)
    with ThreadPoolExecutor(len(folders)) as callers:
        by_text = [list(callers.map(partial(client.post, server, inputs=text), folders)) for text in texts]
    replies = [each.raise_for_status() for row in zip(*by_text, strict=True) for each in row]
    mixed = sum(load.batch_size(each.headers["server-timing"], "infer") > 1 for each in replies)
    return [
        Target(
            "answers from mixed batches", f"{mixed} of {len(replies)}", "over half", 2 * mixed > len(replies)
        ),
        expected.compare("fine-tunes", [each.json() for each in replies], [*itertools.chain(*wanted)]),
    ]


def library_path(server: Stack, options: ScenarioOptions) -> list[Target]:
    targets = [answers.embeds(server, options, "library-bert", "library-bert")]
    targets += answers.resnet(server, options, "library-resnet")
    engines = {server.info(name)["engine"] for name in ("library-bert", "library-resnet")}
    return [
        *targets,
        Target("the engine of those two", ", ".join(engines), "library", engines == {"library"}),
    ]


def torch_files(server: Stack, options: ScenarioOptions) -> list[Target]:
    rows = np.random.default_rng(1).standard_normal((8, WIDTH), np.float32)
    wanted = np.tanh(rows @ _weights().T)
    found = {name: [row["output"] for row in client.answer(server, name, rows.tolist())] for name in FILES}
    return [expected.compare(f"the {name} file", found[name], wanted) for name in FILES]


def _weights() -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)


def _torch_files(folder: Path) -> None:
    """Save one small network from the CPU in each format, so that the server must move it to the device."""
    import torch

    network = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH, bias=False), torch.nn.Tanh()).eval()
    network.load_state_dict({"0.weight": torch.from_numpy(_weights())})
    example = (torch.ones(2, WIDTH),)
    folder.mkdir(parents=True)
    program = torch.export.export(network, example, dynamic_shapes=({0: torch.export.Dim("rows")},))
    torch.export.save(program, folder / FILES["exported"])
    torch.jit.trace(network, example).save(str(folder / FILES["scripted"]))
