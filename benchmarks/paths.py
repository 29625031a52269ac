"""Says where the benchmarks run, and where they keep their files."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
BUILD_DIR = ROOT / "build" / "bench"
"""The folder for plots, logs, and cached results that are slow to compute. Delete it to start afresh."""
