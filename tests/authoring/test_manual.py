"""Runs the manual's examples of custom models."""

import shlex
import subprocess

from tests import manual
from tests.authoring.declared import streaming, told
from tests.stacks import BATCHYARD, model_pool, refusal, resource, save, serving


def test_the_first_model_is_short_and_its_commands_work(tmp_path):
    manual.write_first_model(tmp_path)
    assert len((tmp_path / "model.py").read_text().splitlines()) < 30
    check, serve, curl = manual.blocks("sh")[0].splitlines()
    checked = subprocess.run(
        [BATCHYARD, *shlex.split(check)[1:]], cwd=tmp_path, capture_output=True, text=True
    )
    assert (checked.returncode, checked.stdout.splitlines()[0]) == (0, '{"y":[3.0,6.0]}')
    _, url, _, body = shlex.split(curl, comments=True)
    with serving(*shlex.split(serve)[2:], cwd=tmp_path) as stack:
        assert curl.endswith(stack.post(url.removeprefix("localhost:8000"), content=body).text)
        assert refusal(stack.ask(5, "triple"))[:2] == (422, "invalid_input")


def test_two_models_of_a_pool_have_a_model_py_each_and_one_that_breaks_shows_where(tmp_path):
    sources = {
        "words": f"from batchyard import Model, TensorSpec\n{manual.blocks('py')[1]}",
        "faulty": "from batchyard import Model\nclass Words(Model):\n def __init__(s, c): {}['weights']",
    }
    for name, text in sources.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.py").write_text(text)
    models = [
        resource(name, source=f"file://{name}", pool="shared", custom={"model": "model:Words"})
        for name in sources
    ]
    with serving(save(tmp_path / "models.yaml", model_pool(), *models)) as stack:
        assert refusal(stack.ask("a", "faulty")) == (
            503,
            "model_unavailable",
            "the model cannot be loaded: KeyError: 'weights'",
        )
        with streaming(stack, "one two", "words") as stream:
            assert told(stream) == ("onetwo", ("end", None))
        assert f'{tmp_path}/faulty/model.py", line 3, in __init__' in stack.log()
