"""Tests how a custom model's classes are imported from its source."""

import pytest

from batchyard.errors import LoadError
from batchyard.messages import CustomCode
from batchyard.tasks import loading
from tests.checkpoints import Pipeline, load_model, no_files, revision_of

CODE = CustomCode("model:Scale", "model:Numbers", {"offset": 0})
SOURCE = """
import dataclasses
import numpy as np
from batchyard import Model, Processor
{imports}

@dataclasses.dataclass
class Note:
    text: "str"

class Numbers(Processor):
    def preprocess(self, request):
        request.state["sent"] = request.inputs
        return {{"x": np.array(request.inputs.split(), np.float32)}}

    def postprocess(self, request, outputs):
        return {{"sent": request.state["sent"], "y": outputs["y"].tolist()}}

class Scale(Model):
    def __init__(self, context):
        self.offset = context.options["offset"]

    def predict(self, batch):
        {late}
        return [{{"y": item["x"] * {factor} + self.offset}} for item in batch]
"""


def source(folder, factor="2", imports="", late="", files=None):
    texts = {"model.py": SOURCE.format(factor=factor, imports=imports, late=late), **(files or {})}
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_classes_in_the_source_serve_and_leave_it_untouched(tmp_path, settings, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    custom = CustomCode(CODE.model, CODE.processor, {"offset": 1})
    pipeline = Pipeline(source(tmp_path), settings, custom=custom)
    assert pipeline.one("1 2") == {"sent": "1 2", "y": [3, 5]}
    assert (pipeline.checked.task, pipeline.checked.embeds) == (None, ())
    assert [file.name for file in tmp_path.iterdir()] == ["model.py"]


@pytest.mark.parametrize(
    ("file", "code"),
    [
        ("helpers.py", {"imports": "import helpers", "factor": "helpers.FACTOR"}),
        ("helpers.py", {"imports": "from helpers import FACTOR", "factor": "FACTOR"}),
        ("helpers.py", {"imports": "from . import helpers", "factor": "helpers.FACTOR"}),
        ("helpers.py", {"late": "from helpers import FACTOR", "factor": "FACTOR"}),
        ("parts/__init__.py", {"imports": "import parts", "factor": "parts.FACTOR"}),
        ("parts/inner.py", {"imports": "import parts.inner", "factor": "parts.inner.FACTOR"}),
        ("parts/inner.py", {"imports": "import parts.inner as inner", "factor": "inner.FACTOR"}),
        ("parts/inner.py", {"imports": "from parts import inner", "factor": "inner.FACTOR"}),
    ],
)
def test_two_models_keep_their_own_modules_of_the_same_name(file, code, tmp_path, settings):
    folders = [source(tmp_path / str(n), **code, files={file: f"FACTOR = {n}"}) for n in (3, 4)]
    pipelines = [Pipeline(folder, settings, custom=CODE) for folder in folders]
    assert [pipeline.one("1")["y"] for pipeline in pipelines] == [[3], [4]]


def test_a_data_folder_hides_no_installed_package(tmp_path, settings):
    folder = source(tmp_path, files={"numpy/weights.txt": ""})
    assert Pipeline(folder, settings, custom=CODE).one("1")["y"] == [2]


def test_a_new_revision_reads_the_code_again_while_the_old_one_serves(tmp_path, settings):
    old = Pipeline(source(tmp_path, "2"), settings, custom=CODE)
    new = Pipeline(source(tmp_path, "3"), settings, custom=CODE, id="second")
    assert (old.one("1")["y"], new.one("1")["y"]) == ([2], [3])


def test_code_is_read_again_only_when_nothing_holds_its_revision(tmp_path, settings):
    folder = source(tmp_path, "2", late="import helpers", files={"helpers.py": ""})
    revision = revision_of(folder, custom=CODE, id="held")

    def load():
        fetched = loading.fetch(revision, settings, no_files, weights=True)
        return fetched, loading.model_factory(fetched, settings)()

    fetched, model = load()
    source(folder, "3")
    unloaded = loading.fetch(revision, settings, no_files, weights=True)
    unloaded.release()
    unloaded.release()
    assert model.predict([{"x": 1}]) == [{"y": 2}]
    fetched.release()
    assert load()[1].predict([{"x": 1}]) == [{"y": 3}]


def test_the_size_of_a_custom_model_is_guessed_from_one_format_of_its_weights(tmp_path, settings):
    files = {"a.pt": "x" * 30, "more/b.pt": "x" * 20, "a.onnx": "x" * 40, "data.csv": "x" * 99}
    revision = revision_of(source(tmp_path, files=files), custom=CODE)
    assert loading.fetch(revision, settings, no_files, weights=True).memory_bytes == 50


def test_classes_may_be_installed_instead(tmp_path, settings, monkeypatch):
    (source(tmp_path / "site") / "model.py").rename(tmp_path / "site" / "installed_scale.py")
    monkeypatch.syspath_prepend(tmp_path / "site")
    custom = CustomCode("installed_scale:Scale", "installed_scale:Numbers", CODE.options)
    assert Pipeline(tmp_path, settings, custom=custom).one("1")["y"] == [2]


@pytest.mark.parametrize(
    ("reference", "text", "message"),
    [
        ("absent:Scale", "", "the source has no absent.py"),
        ("other:Scale", "", "has no class Scale"),
        ("model:scale", "", "has no class scale: it has Scale"),
        ("model.py:Scale", "", "leave out the .py"),
        ("other:Scale", "class Scale: ...", "must be a subclass of batchyard.Model"),
        ("model:Numbers", "", "must be a subclass of batchyard.Model"),
        ("other:Scale", "import not_installed", "imports not_installed, which is not installed"),
    ],
)
def test_a_class_that_cannot_be_used_is_told_why(reference, text, message, tmp_path, settings):
    folder = source(tmp_path, files={"other.py": text})
    with pytest.raises(LoadError, match=message):
        load_model(revision_of(folder, custom=CustomCode(reference, CODE.processor, {})), settings)
