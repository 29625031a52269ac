"""Models without a processor, for the tests of gRPC."""

import time
from pathlib import Path

import numpy as np

from batchyard import InvalidInput, Model, TensorSpec


def wait_at(gate):
    Path(f"{gate}.reached").touch()
    while not Path(gate).exists():
        time.sleep(0.01)


class Mirror(Model):
    """Returns its tensors. The parameter `gate` makes it wait, and `fail` makes it raise."""

    def predict(self, batch):
        for item in batch:
            if gate := item.parameters.get("gate"):
                wait_at(gate)
            if item.parameters.get("fail"):
                raise RuntimeError("it was told to fail")
        return [dict(item) for item in batch]


class Spell(Model):
    """Streams a text letter by letter. It refuses to go on at a `!`."""

    streaming = True
    inputs = (TensorSpec("text_input", "str", []),)
    outputs = (TensorSpec("text_output", "str", []), TensorSpec("at", "int16", [2]))

    def predict(self, batch):
        texts = [item["text_input"].item() for item in batch]
        for at in range(max(map(len, texts))):
            if any(text[at : at + 1] == "!" for text in texts):
                raise InvalidInput("it cannot spell that")
            yield [
                {"text_output": text[at], "at": np.array([at, len(text)], "int16")} if text[at:] else None
                for text in texts
            ]
