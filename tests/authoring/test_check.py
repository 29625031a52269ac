"""Tests `batchyard check`, and what an author is told about each way of breaking the interface."""

import json
import subprocess
import sys
import textwrap

import pytest

from batchyard.errors import SetupError
from batchyard.settings import Settings
from batchyard.tools import check as check_tool
from tests.authoring.declared import counter, custom
from tests.checkpoints import photo, tiny_classifier
from tests.stacks import BATCHYARD, resource, save

START = """
import numpy as np
from batchyard import Model, Processor, TensorSpec

class Numbers(Processor):
    def preprocess(self, request):
        return {"x": np.array(request.inputs, np.float32)}

    def postprocess(self, request, outputs):
        return outputs["y"]

class Mine(Model):
"""
SAME = "def predict(self, batch): return [{'y': item['x']} for item in batch]\n"


def author(folder, body):
    (folder / "model.py").write_text(START + textwrap.indent(body, "    "))
    classes = {"model": "model:Mine", "processor": "model:Numbers"}
    return save(folder / "mine.yaml", resource("mine", source="file://.", custom=classes))


@pytest.fixture
def check(tmp_path, capsys):
    def check(file, *inputs, model=None, parameters="{}"):
        code = check_tool.run_check(
            str(file), model, inputs, parameters, Settings(cache_dir=tmp_path / "cache")
        )
        printed = capsys.readouterr()
        return code, list(map(json.loads, printed.out.splitlines())), printed.err

    return check


def test_a_sound_model_prints_its_answers(check, tmp_path):
    assert check(author(tmp_path, SAME), "[1, 2]", "[3]") == (
        0,
        [[1, 2], [3]],
        "A batch of 2 gives the same answers.\n",
    )


def test_a_table_gives_one_input_for_each_row(tmp_path, capsys):
    (rows := tmp_path / "rows.jsonl").write_text('{"id": 1, "x": [1]}\n{"id": 2, "x": [2, 3]}\n')
    settings = Settings(cache_dir=tmp_path / "cache")
    assert check_tool.run_check(str(author(tmp_path, SAME)), None, [str(rows)], "{}", settings, ["x"]) == 0
    assert capsys.readouterr().out == "[1.0]\n[2.0,3.0]\n"


def test_a_whole_body_as_the_input_and_a_forgotten_return_get_warnings(check, tmp_path):
    slips = "Numbers.preprocess = lambda *_: {'x': 1}\nNumbers.postprocess = lambda *_: None"
    file = author(tmp_path, SAME + slips)
    _, _, said = check(file, '{"inputs": 1}')
    assert "with no" in said and "does postprocess return it?" in said
    with pytest.raises(SetupError, match="give the YAML file"):
        check(tmp_path / "model.py", "1")


def test_padding_that_changes_answers_gets_a_warning(check, tmp_path):
    body = """def predict(self, batch):
    return [{"y": [item["x"].sum() / max(len(each["x"]) for each in batch)]} for item in batch]
"""
    code, _, said = check(author(tmp_path, body), "[2, 2]", "[4]")
    assert (code, said.count("warning")) == (0, 1)
    assert "warning: input 2: answer[0] is 4.0 alone, and 2.0 in the batch" in said


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def predict(self, batch): return []", "input 1: predict returned 0 results for a batch of 1"),
        (
            "def predict(self, batch): return [{'y': 1}]",
            "worked alone: predict returned 1 results for a batch of 2",
        ),
        ("def predict(self, batch): return {'y': 1}", "must return a list, one mapping an item, not dict"),
        ("def __init__(self): ...", "model:Mine must define __init__(self, context)"),
        ("def predict(batch): ...", "model:Mine must define predict(self, batch)"),
        ("def predict(self, batch): return [1]", "must give a mapping of names to arrays, not int"),
        ("def predict(self, batch): return [{'y': [[1], [1, 2]]}]", "gave 'y', which is no array"),
        ("def predict(self, batch): return [{'y': {'a': 1}}]", "gave 'y' as object"),
        ("def predict(self, batch): yield [{'y': 1}]", "predict is a generator: set streaming = True"),
        ("async def predict(self, batch): return []", "predict is async"),
        (f"streaming = True\n{SAME}", "so predict must yield, not return list"),
        (
            "streaming = True\ndef predict(self, batch): yield []",
            "predict yielded 0 results for a batch of 1",
        ),
        (f"inputs = [TensorSpec('z', 'float32', [-1])]\n{SAME}", "declares the inputs ['z'], but got ['x']"),
        (f"inputs = [TensorSpec('x', 'int64', [-1])]\n{SAME}", "'x' is float32, but is declared as int64"),
        (f"inputs = [TensorSpec('x', 'float32', [3])]\n{SAME}", "'x' has shape [2], but must be [3]"),
        (
            f"outputs = [TensorSpec('y', 'bytes', [2])]\n{SAME}",
            "output 'y' is float32, but is declared as bytes",
        ),
        (
            f"outputs = [TensorSpec('y', 'float32', [1, -1])]\n{SAME}",
            "'y' has shape [2], but must be [1, -1]",
        ),
        (
            f"inputs = TensorSpec('x', 'float32', [2])\n{SAME}",
            "inputs must be a list of batchyard.TensorSpec",
        ),
        (
            f"inputs = [TensorSpec('x', 'FP32', [2])]\n{SAME}",
            "loading the model: the input 'x' is declared as 'FP32'",
        ),
        (f"inputs = [TensorSpec('x', 'float32', [None])]\n{SAME}", "with -1 for any size"),
        (f"outputs = [TensorSpec('y', 'float32', [2])] * 2\n{SAME}", "outputs have the same name"),
    ],
)
def test_a_slip_is_named_with_what_was_expected(check, tmp_path, body, message):
    code, _, said = check(author(tmp_path, body), "[1, 2]")
    assert (code, message in said) == (1, True), said


def test_streams_raw_models_files_and_built_in_tasks_are_checked_too(check, tmp_path):
    classifier = resource("classifier", source=f"file://{tiny_classifier(tmp_path / 'tiny')}")
    file = save(tmp_path / "models.yaml", counter(), custom("shout", "tensors:Shout"), classifier)
    _, (chunks,), said = check(file, "a", model="count", parameters='{"count": 2, "steady": true}')
    assert ([each["text_output"] for each in chunks], "warning" in said) == (["a0 ", "a1 "], False)
    assert check(file, "hi there", model="shout")[1] == [{"text_output": ["HI THERE"]}]
    (tmp_path / "cat.jpg").write_bytes(photo())
    assert len(check(file, f"@{tmp_path}/cat.jpg", model="classifier", parameters='{"top_k": 2}')[1][0]) == 2
    for message, inputs, options in [
        ("one of count, shout, classifier", "a", {}),
        ("No such file", "@absent", {"model": "shout"}),
        ("JSON takes double quotes", "{'a': 1}", {"model": "shout"}),
        ("must be a JSON object", "a", {"model": "shout", "parameters": "[]"}),
    ]:
        with pytest.raises(SetupError, match=message):
            check(file, inputs, **options)


def test_a_debugger_stops_in_predict_and_a_traceback_shows_the_authors_line(tmp_path):
    file = author(tmp_path, "def predict(self, batch):\n    breakpoint()\n    return 1 / 0\n")
    arguments = ["check", file, "--input", "[7]"]
    done = subprocess.run(
        [BATCHYARD, *arguments], input="p batch[0]['x'] * 6\nc\n", capture_output=True, text=True
    )
    assert (done.returncode, "array([42.]" in done.stdout) == (1, True)
    assert f'File "{tmp_path}/model.py", line 15, in predict' in done.stderr.splitlines()[1]

    debugged = [sys.executable, "-m", "pdb", "-c", "continue", "-m", "batchyard", *arguments]
    done = subprocess.run(debugged, input="c\np len(batch) + 41\n", capture_output=True, text=True)
    assert "post mortem" in done.stdout + done.stderr and "42" in done.stdout
