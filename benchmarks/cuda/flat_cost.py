"""A built-in model whose calls take a fixed time whatever the batch, after a slow first call."""

import itertools
import json
import shutil
import tempfile
from pathlib import Path

import uvloop

from benchmarks import checked_requests, load, stack
from benchmarks.cuda import checkpoints
from benchmarks.scenario import ScenarioOptions, Target, print_row

CALLERS, BATCH = 128, 32
MILLISECONDS = 5, 50, 200

NETWORK = """
import time

import transformers


class Flat(transformers.BertModel):
    is_first_call = True

    def forward(self, input_ids, **_):
        time.sleep(1 if self.is_first_call else self.config.milliseconds / 1000)
        self.is_first_call = False
        return (self.embeddings.word_embeddings(input_ids)[..., :16],)
"""


def run(options: ScenarioOptions) -> list[Target]:
    targets = []
    with tempfile.TemporaryDirectory() as root:
        models = [_model(Path(root, f"flat-{each}"), each, options) for each in MILLISECONDS]
        with stack.serving(stack.pool(), *models) as server:
            for milliseconds in MILLISECONDS:
                server.load(name := f"flat-{milliseconds}")
                asked = itertools.repeat(checked_requests.of_json(name, "the cat sat on the mat", bool))
                seconds = max(3, 40 * milliseconds / 1000)
                rate = uvloop.run(load.closed_loop(server.port, asked, seconds, 3, CALLERS)).rate
                share = rate / (BATCH * 1000 / milliseconds)
                measured = f"{rate:,.0f} texts/s, {share:.0%} of the rate of full batches"
                print_row(f"{milliseconds} ms a call", measured)
                if milliseconds >= 50:
                    targets.append(Target(f"{milliseconds} ms a call", measured, "90%", share >= 0.9))
    return targets


def _model(folder: Path, milliseconds: int, options: ScenarioOptions) -> stack.Document:
    shutil.copytree(checkpoints.folder("overflowing", options), folder)
    (folder / "flat.py").write_text(NETWORK)
    config = json.loads((folder / "config.json").read_text())
    config |= {"auto_map": {"AutoModel": "flat.Flat"}, "milliseconds": milliseconds}
    (folder / "config.json").write_text(json.dumps(config))
    spec = {"engine": "torch", "trustRemoteCode": True, "batching": {"maxSize": BATCH}}
    return stack.model(folder.name, f"file://{folder}", **spec)
