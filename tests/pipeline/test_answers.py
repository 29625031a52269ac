"""Sends requests through the gateway and the three stages, and checks what comes back."""

import re

import pytest

from tests.servers import eventually
from tests.stacks import refusal

STAGES = ["preprocess", "infer", "postprocess"]
LARGE = 100_000


def test_a_request_crosses_every_stage(stack):
    answer = stack.answer({"say": "héllo ☃", "size": 4})
    assert (answer["say"], answer["sum"]) == ("héllo ☃", 12)


def test_an_alias_reaches_the_same_model(stack):
    assert stack.answer(1, "org/Probe") == stack.answer(1, "probe")


def test_a_callers_parameters_override_those_of_the_resource(stack):
    assert stack.answer(1, parameters={"b": 2, "c": 3})["parameters"] == {"a": 1, "b": 2, "c": 3}


@pytest.mark.parametrize("count", [0, 1, 1000])
def test_a_list_is_answered_in_order(stack, count):
    sizes = [(number * 37) % 900 for number in range(count)]
    answers = stack.answer([{"say": number, "size": size} for number, size in enumerate(sizes)])
    assert [(each["say"], each["sum"]) for each in answers] == [(n, s * (s - 1)) for n, s in enumerate(sizes)]


def test_sixty_four_callers_share_batches_and_each_gets_its_own_answer(stack, gate, callers):
    holder = callers.submit(stack.answer, {"infer": gate.path})
    gate.reached()
    waiting = [callers.submit(stack.ask, number) for number in range(64)]
    eventually(lambda: stack.info()["queued"] == 64)
    # This request queues behind the others, so its answer shows that they have all left preprocess.
    stack.ask({"preprocess": "refuse"})
    gate.open()
    responses = [each.result() for each in waiting]
    assert [response.json()["say"] for response in responses] == list(range(64))
    assert {response.json()["batch"] for response in responses} == {32}
    assert all('desc="batch of 32' in response.headers["server-timing"] for response in responses)
    assert holder.result()["batch"] == 1


@pytest.mark.parametrize(("size", "route"), [(LARGE, "shared memory"), (3, "Redis")])
def test_large_tensors_cross_in_shared_memory_both_ways(stack, size, route):
    response = stack.ask({"size": size})
    assert response.json()["sum"] == size * (size - 1)
    routes = re.findall(r'(\w+);dur=[\d.]+;desc="\w+ of 1, ([\w ]+)"', response.headers["server-timing"])
    assert routes == [("infer", route), ("postprocess", route)]
    assert stack.tensor_files() == []


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ("raise", (500, "model_error", "RuntimeError: {} broke")),
        ("refuse", (422, "invalid_input", "{} cannot take this")),
        ("exit", (500, "model_error", "SystemExit: 3")),
    ],
)
def test_an_error_in_any_stage_reaches_its_caller_and_frees_its_memory(stack, stage, action, expected):
    status, code, message = expected
    assert refusal(stack.ask({stage: action, "size": LARGE})) == (status, code, message.format(stage))
    assert stack.tensor_files() == []
    assert stack.answer("next")["say"] == "next"


def test_an_authors_traceback_goes_to_the_log(stack):
    stack.ask({"infer": "raise"})
    assert re.search(r'probe\.py", line \d+, in predict', stack.log())


def test_a_bad_item_fails_alone_in_its_batch(stack, gate, callers):
    callers.submit(stack.answer, {"infer": gate.path})
    gate.reached()
    waiting = [callers.submit(stack.ask, orders) for orders in ({}, {"infer": "raise"}, {})]
    eventually(lambda: stack.info()["queued"] == 3)
    gate.open()
    assert [each.result().status_code for each in waiting] == [200, 500, 200]


def test_a_bad_item_of_a_list_is_named_and_the_rest_are_withdrawn(stack, gate, callers):
    callers.submit(stack.answer, {"infer": gate.path})
    gate.reached()
    response = stack.ask([{"size": LARGE}] * 5 + [{"preprocess": "refuse"}])
    assert refusal(response) == (422, "invalid_input", "inputs[5]: preprocess cannot take this")
    assert stack.info()["queued"] == 0
    eventually(lambda: not stack.tensor_files())


@pytest.mark.parametrize(
    ("orders", "status", "message"),
    [
        ({"dtype": "int64"}, 500, "the input 'x' is int64, but is declared as float32"),
        ({"shape": [1, 3]}, 422, "the input 'x' has shape [1, 3], but must be [-1]"),
        ({"dtype": "object"}, 500, "preprocess gave 'x' as object"),
        ({"answer": "none"}, 500, "predict returned 0 results for a batch of 1"),
        (
            {"answer": "not json"},
            500,
            "what postprocess returns must be JSON: it holds an instance of object",
        ),
    ],
)
def test_an_author_is_told_how_the_interface_was_broken(stack, orders, status, message):
    response = stack.ask(orders)
    assert response.status_code == status
    assert message in response.json()["error"]


def test_a_deadline_says_what_the_request_was_waiting_for(stack, gate, callers):
    running = callers.submit(stack.ask, {"infer": gate.path, "size": LARGE}, "hasty")
    gate.reached()
    status, code, message = refusal(stack.ask({"size": LARGE}, "hasty"))
    assert (status, code) == (504, "deadline_exceeded")
    assert message.startswith("no answer in 2 s: it was still waiting for infer")
    assert refusal(running.result())[2] == "no answer in 2 s: it was still running in infer"
    gate.open()
    eventually(lambda: not stack.tensor_files())
    assert stack.answer("next", "hasty")["say"] == "next"
