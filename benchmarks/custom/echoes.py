"""Defines models that use no CPU time, so that only the server's own cost is measured."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from batchyard import Model, Processor, Request

BATCH_SECONDS, ITEM_SECONDS = 0.04, 0.002
STRIDE = 151


class Length(Processor):
    def preprocess(self, request: Request) -> Mapping[str, Any]:
        return {"length": len(request.inputs)}

    def postprocess(self, request: Request, outputs: Mapping[str, Any]) -> int:
        return int(outputs["length"])


class Echo(Model):
    def predict(self, batch: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        return batch


class Sampler(Model):
    """Returns every `STRIDE`th value of a picture: about as many as a classifier has logits."""

    def predict(self, batch: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        return [{"sample": item["pixels"].ravel()[::STRIDE]} for item in batch]


class Sleeper(Model):
    """Sleeps like a process that waits for a GPU, and records each wait in the file named by SLEEPER_LOG."""

    def predict(self, batch: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        started, seconds = time.perf_counter(), BATCH_SECONDS + ITEM_SECONDS * len(batch)
        if path := os.environ.get("SLEEPER_LOG"):
            with open(path, "a") as log:  # noqa: PTH123
                print(started, started + seconds, file=log)
        time.sleep(max(started + seconds - time.perf_counter(), 0))
        return batch
