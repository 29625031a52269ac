"""Tests that `batchyard check` runs a model's examples, as a server does before a cutover."""

import subprocess

import pytest

from batchyard.messages import Example
from batchyard.settings import Settings
from batchyard.tasks.examples import run_examples
from batchyard.tools.check import run_check
from tests.stacks import BATCHYARD, probe, save


@pytest.fixture
def check(tmp_path, capsys):
    def check(*examples, inputs=(), given="{}", **spec):
        file = save(tmp_path / "probe.yaml", probe(examples=list(examples), **spec))
        code = run_check(str(file), None, inputs, given, Settings(cache_dir=tmp_path / "cache"))
        return code, *capsys.readouterr()

    return check


@pytest.mark.parametrize(
    ("expect", "body", "fault"),
    [
        ({"a": [0.5]}, {"a": [0.51, 7], "b": 1}, None),
        ([], [1], None),
        (0, 0.001, None),
        (1000, 1000.02, "should give 1000, but gave 1000.02"),
        (1, True, "should give 1, but gave true"),
        (False, 0, "should give false, but gave 0"),
        ([1, 2], [1], "should give 2 at [1], but gave nothing, in the answer [1]"),
        ({"a": None}, {}, "should give null at ['a'], but gave nothing, in the answer {}"),
        ([{"a": 1}], {"a": 1}, 'should give [{"a":1}], but gave {"a":1}'),
        (0.5, 10**400, f"should give 0.5, but gave 1{'0' * 59}…"),
    ],
)
def test_an_answer_is_matched_on_what_is_expected(expect, body, fault):
    next(steps := run_examples([Example("x" * 100, expect=expect)], {}))
    with pytest.raises(StopIteration) as end:
        steps.send(body)
    assert end.value.value == (fault and f'examples[0], with the inputs "{"x" * 59}…, {fault}')


def test_examples_need_no_input_and_get_the_default_parameters(check):
    first = {"inputs": "a", "parameters": {"b": 2}, "expect": {"parameters": {"a": 1, "b": 2}}}
    second = {"inputs": ["a", "b"], "expect": [{"say": "a"}, {"say": "b"}]}
    assert check(first, second, parameters={"a": 1, "b": 1}) == (0, "", "All 2 examples pass.\n")


def test_a_raising_example_fails_with_its_traceback_and_the_servers_message(check):
    code, _, printed = check({"inputs": ["a", {"infer": "raise"}]})
    assert code == 1 and "Traceback" in printed
    assert printed.endswith(
        'batchyard: examples[0], with the inputs ["a",{"infer":"raise"}], failed with 500 model_error:'
        " inputs[1]: RuntimeError: infer broke\n"
    )


def test_examples_run_after_the_inputs_and_print_no_answer(check):
    code, answers, printed = check({"inputs": "a", "expect": {"sum": 4}}, inputs=["b"])
    assert (code, len(answers.splitlines())) == (1, 1) and "should give 4 at ['sum'], but gave 3.0" in printed


def test_nothing_to_run_is_no_success(check):
    assert check()[0] == check({"inputs": "a"}, given='{"a": 1}')[0] == 2


def test_every_model_of_a_file_is_checked(tmp_path):
    crashing, good = [{"inputs": {"infer": "kill"}}], [{"inputs": "a"}]
    models = probe("crashing", examples=crashing), probe("good", examples=good), probe("untested")
    command = [BATCHYARD, "check", save(tmp_path / "models.yaml", *models)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert done.returncode == 1 and done.stderr.endswith("the check failed for crashing\n")
    assert "good:\nThe example passes.\n" in done.stderr and "untested is not checked" in done.stderr
