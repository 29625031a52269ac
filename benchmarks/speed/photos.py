"""Measures the CPU time of a 1280 by 960 JPEG, with ResNet-50's processor and a network that costs nothing.

The baseline is Pillow on the same photos. It decodes each, and resizes it as the processor does: bicubic, to
256 pixels on the shorter side. It neither crops nor normalises.
"""

import io
from collections.abc import Sequence
from functools import partial

from PIL import Image

from benchmarks import checked_requests, stack, stand_ins
from benchmarks.scenario import Target
from benchmarks.speed import comparison, contestants, host_cost, workloads
from benchmarks.speed.contestants import BATCHYARD

CALLERS = 16
SHORTER_SIDE = 256
PILLOW = "Pillow, decoding and resizing"


def run(options: comparison.ComparisonOptions) -> list[Target]:
    folder = stand_ins.free_classifier()
    requests = checked_requests.large_photos("photos", folder)
    resource = workloads.without_pool(stack.model("photos", f"file://{folder}"))
    workload = workloads.Workload("photos", CALLERS, requests, resource, env=stand_ins.ONE_THREAD)
    baselines = {PILLOW: partial(_decode_and_resize, [each.body for each in requests])}
    with comparison.start_all(contestants.start_batchyard(workload)) as started:
        results = host_cost.run_rounds(started, 1, baselines, options)
    results.show("photo")
    return [results.at_most(1.2, "photos, CPU time of the stack / decoding and resizing", BATCHYARD, PILLOW)]


def _decode_and_resize(photos: Sequence[bytes]) -> int:
    for photo in photos:
        image = Image.open(io.BytesIO(photo))
        width, height = (side * SHORTER_SIDE // min(image.size) for side in image.size)
        image.resize((width, height), Image.Resampling.BICUBIC)
    return len(photos)
