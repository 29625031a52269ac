import pytest

from benchmarks import stack


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setitem(stack.ENV, "BATCHYARD_CACHE_DIR", str(tmp_path / "cache"))
