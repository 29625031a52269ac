"""Tests `batchyard check --reference` on a small checkpoint of every task."""

import json
import subprocess

import pytest
import skops.io
from sklearn.linear_model import LinearRegression

from batchyard.settings import Settings
from batchyard.tasks.base import labels
from batchyard.tasks.catalog import TASKS
from batchyard.tools.reference.catalog import REFERENCES
from batchyard.tools.reference.command import run_reference_check
from tests.authoring.declared import counter
from tests.checkpoints import photo, tiny_classifier, tiny_encoder
from tests.differential.every_task import BUILDERS
from tests.published import SHORT_SPEECH, WHISPER, pinned
from tests.stacks import BATCHYARD, resource, save
from tests.tasks import retrievers
from tests.tasks.conftest import inline_export  # noqa: F401


@pytest.fixture
def check(tmp_path, capsys):
    def check(source, *inputs, parameters=None, **spec):
        source = source if isinstance(source, str) else f"file://{source}"
        file = save(tmp_path / "model.yaml", resource("tested", source=source, **{"engine": "torch"} | spec))
        settings = Settings(cache_dir=tmp_path / "cache", device="cpu", threads=1)
        capsys.readouterr()
        code = run_reference_check(str(file), None, inputs, json.dumps(parameters or {}), settings)
        return code, "".join(capsys.readouterr())

    return check


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("encoder"))


def test_every_task_has_a_reference_and_a_checkpoint_to_try_it_on():
    for_files = {name for name, task in TASKS.items() if task.implementations[0].model.startswith("files.")}
    assert REFERENCES.keys() == TASKS.keys() - for_files == {task for task, _ in BUILDERS}


@pytest.mark.parametrize(("task", "build"), BUILDERS, ids=[task for task, _ in BUILDERS])
def test_each_task_equals_its_library_on_the_samples(check, tmp_path, task, build):
    inputs = [f"@{SHORT_SPEECH}"] if task == "automatic-speech-recognition" else []
    code, printed = check(build(tmp_path / "checkpoint"), *inputs, task=task)
    assert code == 0, printed
    assert f"task       {task}\n" in printed and " 1: equal" in printed and "not compared" not in printed


def test_a_saved_clip_is_compared_on_an_image(check, tmp_path):
    (file := tmp_path / "cat.jpg").write_bytes(photo())
    code, printed = check(retrievers.clip(tmp_path / "model"), f"@{file}")
    assert code == 0 and "input 1: equal" in printed, printed


def test_whisper_is_compared_on_the_users_recording_and_has_no_sample(check):
    options = {"num_beams": 1, "return_timestamps": True}
    code, printed = check(pinned(WHISPER), f"@{SHORT_SPEECH}", parameters=options)
    assert code == 0 and "input 1: equal" in printed, printed
    code, printed = check(pinned(WHISPER))
    assert code == 2 and "give a recording with --input @FILE" in printed


def test_the_path_and_its_reason_are_printed(check, encoder, tmp_path):
    assert "path       fast: " in check(encoder, "the cat")[1]
    folder = tiny_encoder(tmp_path / "templated")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}query : {{ m.content }}{% endfor %}")
    code, printed = check(folder, "the cat", "a dog sat on the mat")
    path = next(line for line in printed.splitlines() if line.startswith("path"))
    assert code == 0 and path.startswith("path       library: ") and "template" in path
    assert "input 2: equal, cosine 1.000000" in printed


def test_a_table_is_compared_row_by_row(check, encoder, tmp_path):
    (rows := tmp_path / "rows.csv").write_text("id;text\n1;the cat\n2;a dog, a mat\n")
    code, printed = check(encoder, str(rows))
    assert code == 0 and "input 2: equal" in printed and "input 3" not in printed, printed


def test_the_specs_prompts_and_parameters_reach_both_sides(check, encoder):
    code, printed = check(encoder, prompts={"mine": "the dog : "}, parameters={"dimensions": 4})
    assert code == 0 and "sample 6: equal" in printed


def test_a_wrong_answer_is_described_and_fails(check, tmp_path, monkeypatch):
    monkeypatch.setitem(labels.FUNCTIONS, "softmax", labels.sigmoid)
    (tmp_path / "cat.jpg").write_bytes(photo())
    code, printed = check(tiny_classifier(tmp_path / "vit"), f"@{tmp_path}/cat.jpg")
    assert code == 1 and "input 1: DIFFERENT: alone, the answer[0]['score'] is 0." in printed


def test_an_input_that_only_batchyard_refuses_fails(check, encoder):
    code, printed = check(encoder, "a", "the cat " * 99, parameters={"truncate": False})
    assert code == 1 and "input 1: equal" in printed and "input 2: REFUSED: the text is over" in printed


@pytest.mark.usefixtures("inline_export")
@pytest.mark.parametrize(
    ("spec", "heading"),
    [
        ({"precision": "bfloat16"}, "On torch in bfloat16, a cosine must be at least 0.995,"),
        ({"precision": "int8", "engine": "auto"}, "On onnx in int8, a cosine must be at least 0.95,"),
    ],
)
def test_the_specs_precision_is_what_is_compared(check, encoder, spec, heading):
    code, printed = check(encoder, "the cat sat on the mat", **spec)
    assert code == 0 and heading in printed and "equal, cosine 0.9" in printed, printed


def test_what_cannot_be_compared_is_no_success(check, tmp_path):
    reader = tiny_encoder(tmp_path / "reader", "BertForQuestionAnswering")
    short, long = (json.dumps({"question": "a cat", "context": "the dog " * each}) for each in (2, 99))
    code, printed = check(reader, short, long)
    assert code == 2 and "input 1: equal" in printed and "input 2: not compared" in printed
    code, printed = check(reader, short, parameters={"align_to_words": True})
    assert code == 2 and "has no counterpart of the parameter align_to_words" in printed


def test_a_model_file_has_no_second_library_to_compare_with(check, tmp_path):
    skops.io.dump(LinearRegression().fit([[0], [1]], [1, 3]), tmp_path / "line.skops")
    code, printed = check(tmp_path / "line.skops", "[2]", engine="auto")
    assert code == 2 and "it is a model file" in printed and "Leave out --reference" in printed


def test_a_model_that_does_not_load_fails(check, tmp_path):
    (tiny_encoder(tmp_path / "empty") / "model.safetensors").unlink()
    code, printed = check(tmp_path / "empty")
    assert code == 1 and "loading the model" in printed and "weights" in printed


def test_the_command_explains_a_custom_model_and_a_missing_input(tmp_path):
    file = save(tmp_path / "counter.yaml", counter("counter"))
    for flags, words in ((["--reference"], "it is a custom model"), ([], "give at least one input")):
        done = subprocess.run([BATCHYARD, "check", file, *flags], capture_output=True, text=True, timeout=90)
        assert done.returncode == 2 and words in done.stderr
