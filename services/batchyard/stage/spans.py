"""A traced item's passage through a stage: one span for its wait, and one for the work."""

import time

from batchyard.messages import StageTiming
from batchyard.telemetry import tracing

_tracer: tracing.Tracer | None = None


def start(stage: str) -> None:
    global _tracer
    _tracer = tracing.start(stage)


def record(parent: str, model: str, timing: StageTiming, claimed_at: float, error: str | None = None) -> None:
    """Call as the work ends. Between the two spans lies the work on the items before it in its group."""
    if _tracer is None:
        return
    stage, now, about = timing.stage.value, time.time(), {"batchyard.model": model}
    _tracer.record_span(f"{stage}-wait", parent, claimed_at - timing.wait / 1000, claimed_at, about)
    how = {"batchyard.batch_size": timing.batch_size, "batchyard.shared_memory": timing.shared_memory}
    _tracer.record_span(stage, parent, now - timing.work / 1000, now, {**about, **how}, error)
