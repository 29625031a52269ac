"""Records two tracing spans for a traced item in each stage: one for its wait, and one for the work."""

import time

from batchyard.messages import StageTiming
from batchyard.telemetry import tracing

_tracer: tracing.Tracer | None = None


def start(stage: str) -> None:
    """Set up tracing. The main thread calls this once, before the process has any other thread."""
    global _tracer
    _tracer = tracing.start(stage)


def record(
    parent: str, model: str, revision: str, timing: StageTiming, claimed_at: float, error: str | None = None
) -> None:
    """Record an item's spans. Call this when the work on the item ends.

    A gap between the two spans is the time spent on the items that were ahead of it in a worker's group.
    """
    if _tracer is None:
        return
    stage, now = timing.stage.value, time.time()
    common = {"batchyard.model": model, "batchyard.revision": revision}
    _tracer.record_span(f"{stage}-wait", parent, claimed_at - timing.wait / 1000, claimed_at, common)
    details = {"batchyard.batch_size": timing.batch_size, "batchyard.shared_memory": timing.shared_memory}
    _tracer.record_span(stage, parent, now - timing.work / 1000, now, {**common, **details}, error)
