import shutil

import pytest

from batchyard.engines import selection
from batchyard.settings import Settings


@pytest.fixture
def settings(tmp_path):
    yield Settings(cache_dir=tmp_path / "cache", device="cpu", threads=1)
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)  # Exported graphs are as large as the weights.


@pytest.fixture
def inline_export(monkeypatch):
    """Export to ONNX in this process, for tests of an export's answers. A new one would import torch again.

    The export is not timed against torch, because `engine: onnx` uses it whatever its speed.
    """
    from batchyard.engines.onnx import export

    def build(request, background):
        folder, options = request.export_folder, (request.threads, request.precision)
        with request.store.writing(folder.folder):
            folder.publish(export.build(request.recipe, folder.draft, *options, reserve=lambda size: None))
        return folder.result()

    monkeypatch.setattr(selection, "build", build)
    monkeypatch.setattr(export, "_speedup", lambda *_: 1.0)
