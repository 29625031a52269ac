"""Where the benchmarks run, and where they keep things."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
BUILD_DIR = ROOT / "build" / "bench"
"""What is slow to make, and the same each time. Delete it to start afresh."""
