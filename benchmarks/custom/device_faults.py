"""Defines models that cause real GPU faults. On a CPU they raise the nearest equivalent."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from batchyard import Model, Processor, Request

Batch = Sequence[Mapping[str, Any]]


class Number(Processor):
    def preprocess(self, request: Request) -> Mapping[str, Any]:
        return {"x": np.array(request.inputs)}

    def postprocess(self, request: Request, outputs: Mapping[str, Any]) -> Any:
        return outputs["y"].item()


class Allocating(Model):
    """Treats each item as a percentage of the device's memory, allocates the batch's total, and echoes it."""

    def predict(self, batch: Batch) -> list[Mapping[str, Any]]:
        import torch

        share = sum(int(item["x"]) for item in batch) / 100
        if self.context.device == "cuda":
            nbytes = int(share * torch.cuda.mem_get_info()[1])
        else:
            nbytes = 2**60 if share > 1 else 1
        torch.empty(nbytes, dtype=torch.uint8, device=self.context.device)
        return [{"y": item["x"]} for item in batch]


class Filling(Model):
    """Takes all of the GPU's free memory at its first call, and keeps it until it is evicted."""

    def predict(self, batch: Batch) -> list[Mapping[str, Any]]:
        import torch

        self.held = []
        for nbytes in (2**30, 2**25, 2**20, 2**12) if self.context.device == "cuda" else ():
            with suppress(torch.OutOfMemoryError):
                while True:
                    self.held.append(torch.empty(nbytes, dtype=torch.uint8, device="cuda"))
        return [{"y": item["x"]} for item in batch]


class Indexing(Model):
    """Looks each item up in a table of the first ten squares. A larger index is a device-side assert."""

    def predict(self, batch: Batch) -> list[Mapping[str, Any]]:
        import torch

        squares = torch.arange(10, device=self.context.device) ** 2
        found = squares[torch.tensor([int(item["x"]) for item in batch], device=self.context.device)]
        return [{"y": np.array(each)} for each in found.tolist()]
