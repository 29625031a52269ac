"""A light model that tells, with each answer, the most models that its pod has held at once.

They are told apart by their factors, since the revisions of one model take one place in the cache.
"""

import tempfile
import uuid
from pathlib import Path

import numpy as np

from batchyard import Model, Processor

OFFSET = 0

# The count is kept in files, because each revision has its own copy of this module.
HELD, PEAKS = (Path(tempfile.gettempdir(), name) for name in ("held", "peaks"))


class Number(Processor):
    def preprocess(self, request):
        request.state["offset"] = OFFSET
        return {"x": np.array([request.inputs], np.float32)}

    def postprocess(self, request, outputs):
        offsets = [request.state["offset"], outputs["offset"].item(), OFFSET]
        return {"y": outputs["y"].item(), "offsets": offsets, "most_held": outputs["most_held"].item()}


class Scale(Model):
    def __init__(self, context):
        self.factor = context.options["factor"]
        for folder in (HELD, PEAKS):
            folder.mkdir(exist_ok=True)
        self.mark = HELD / f"{uuid.uuid4().hex}.{self.factor}"
        self.mark.touch()
        (PEAKS / str(len({mark.suffix for mark in HELD.iterdir()}))).touch()

    def predict(self, batch):
        most = max(int(peak.name) for peak in PEAKS.iterdir())
        facts = {"offset": np.array([OFFSET]), "most_held": np.array([most])}
        return [{"y": item["x"] * self.factor + OFFSET, **facts} for item in batch]

    def close(self):
        self.mark.unlink()
