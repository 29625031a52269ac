"""Finds the programs that some tests need, and that `make test` installs."""

import shutil
from pathlib import Path

import pytest

HELM = shutil.which("helm", path=Path(__file__).parents[1] / "build/tools/bin") or shutil.which("helm")

needs_helm = pytest.mark.skipif(not HELM, reason="there is no helm: `make test` installs it")
