"""Defines a model whose `predict` takes a set time."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchyard import Context, Model, Processor, Request


class Number(Processor):
    def preprocess(self, request: Request) -> Mapping[str, Any]:
        return {"x": np.array([request.inputs], np.float32)}

    def postprocess(self, request: Request, outputs: Mapping[str, Any]) -> float:
        return float(outputs["x"][0])


class Delayed(Model):
    def __init__(self, context: Context) -> None:
        self.seconds = context.options["seconds"]
        self.item_seconds = context.options.get("item_seconds", 0)

    def predict(self, batch: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        time.sleep(self.seconds + len(batch) * self.item_seconds)
        return [{"x": item["x"]} for item in batch]
