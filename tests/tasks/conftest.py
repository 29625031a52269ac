import shutil

import pytest

from batchyard.settings import Settings


@pytest.fixture
def settings(tmp_path):
    yield Settings(cache_dir=tmp_path / "cache", device="cpu", threads=1)
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)  # Exported graphs are as large as the weights.
