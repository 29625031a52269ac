"""Defines models that are slow in exactly one place: in preprocess, or while they load."""

import io
import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchyard import Context, Model, Processor, Request


class Numbers(Processor):
    def preprocess(self, request: Request) -> Mapping[str, Any]:
        return {"x": np.array(request.inputs, np.float32)}

    def postprocess(self, request: Request, outputs: Mapping[str, Any]) -> float:
        return float(outputs["mean"])


class Thumbnail(Numbers):
    """Decodes a whole photo and shrinks it, which makes preprocess the bottleneck."""

    def preprocess(self, request: Request) -> Mapping[str, Any]:
        from PIL import Image

        small = Image.open(io.BytesIO(request.inputs)).resize((32, 32), Image.Resampling.LANCZOS)
        return {"x": np.asarray(small, np.float32)}


class Mean(Model):
    def predict(self, batch: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        return [{"mean": item["x"].mean()} for item in batch]


class Sleeping(Mean):
    """Sleeps while it loads."""

    def __init__(self, context: Context) -> None:
        time.sleep(context.options["seconds"])


class Working(Mean):
    """Keeps the CPU busy while it loads, by importing transformers and rereading real checkpoints."""

    def __init__(self, context: Context) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        end = time.monotonic() + context.options["seconds"]
        for folder in itertools.cycle(context.options["checkpoints"]):
            network = transformers.AutoModel.from_pretrained(folder)
            self.weights = [tensor.clone() for tensor in network.state_dict().values()]
            if time.monotonic() >= end:
                break
