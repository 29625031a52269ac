"""What the roles' Prometheus metrics have in common."""

from pathlib import Path

from prometheus_client import CollectorRegistry, disable_created_metrics, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120)
"""The buckets of every time."""

disable_created_metrics()  # type: ignore[no-untyped-call]


def of_stages(folder: Path | None) -> bytes:
    """The sum of what all stage processes, alive or dead, have counted in that folder."""
    registry = CollectorRegistry()
    if folder and folder.is_dir():
        MultiProcessCollector(registry, str(folder))  # type: ignore[no-untyped-call]
    return generate_latest(registry)
