"""A canary answers its share of the requests, and no caller suffers from its faults."""

import asyncio
import threading
import time
from collections import Counter

import aiohttp
import pytest
import uvloop

from benchmarks import load
from tests.rollouts.updates import revision_of, versioned
from tests.servers import eventually
from tests.stacks import Gate, probe, refusal

pytestmark = pytest.mark.slow

ENDLESS = {"minRequests": 1_000_000}
PROBE = probe()["spec"]


def test_a_canary_at_ten_percent_answers_about_that_share_and_its_counts_are_exact(declare):
    model = declare(**versioned())
    model.update("canary", ENDLESS | {"percent": 10}, **versioned(offset=1))
    numbers, answers = iter(range(5000)), Counter()

    async def call(session: aiohttp.ClientSession):
        for number in numbers:
            async with session.post(f"/models/{model.name}", json={"inputs": {"n": number}}) as response:
                assert await response.json() == {"n": number + (revision_of(response) == model.new)}
                answers[revision_of(response)] += 1

    async def send_all():
        async with load.connect(model.stack.port) as session:
            await asyncio.gather(*(call(session) for _ in range(32)))

    uvloop.run(send_all())
    assert 400 <= answers[model.new] <= 600
    model.wait_for_count("requests", answers[model.new])
    model.wait_for_count("serving_requests", 5000 - answers[model.new])
    series = f'batchyard_rollout_requests_total{{model="{model.name}",outcome="ok",role="candidate"}}'
    assert f"{series} {answers[model.new]}.0" in model.stack.get("/metrics").text


@pytest.mark.parametrize("fails", [1, 5])
def test_a_failing_canary_is_rejected_and_no_caller_gets_an_error(declare, fails):
    model = declare(**versioned())
    model.update("canary", {"percent": 50, "minRequests": 100}, **versioned(fails=fails))
    why, answers = model.load_until_rejected()
    assert "model_error" in why and "the serving revision 0.0%" in why
    assert (answers[model.new] > 0) == (fails > 1)


def test_an_input_that_both_revisions_refuse_is_not_held_against_the_canary(declare):
    model = declare(**versioned())
    model.update("canary", {"minRequests": 5}, **versioned(offset=0))
    for _ in range(10):
        assert refusal(response := model.ask(-1))[:2] == (422, "invalid_input")
        assert revision_of(response) == model.old
    model.wait_for_count("shared_errors", 10)
    assert model.count("requests") == 0
    model.load_until(lambda: model.revision == model.new)


def test_a_list_is_answered_by_one_revision(declare):
    model = declare(**versioned())
    model.update("canary", ENDLESS | {"percent": 70}, **versioned(offset=1000, fails=50))
    starts = iter(range(0, 10**9, 20))

    def send():
        numbers = range(start := next(starts), start + 20)
        response = model.stack.ask([{"n": each} for each in numbers], model.name)
        offset = 1000 * (revision_of(response) == model.new)
        assert response.json() == [{"n": each + offset} for each in numbers]
        return revision_of(response)

    answers = model.load_until(lambda: model.count("requests") >= 60 and model.count("errors"), send)
    assert answers.keys() == {model.old, model.new}


def test_a_manual_rollout_waits_until_it_is_approved(declare):
    model = declare(**versioned())
    model.update("canary", {"percent": 50, "promote": "manual"}, **versioned(offset=0))
    model.load_until(lambda: model.count("requests") >= 200 and model.state == "waiting")
    assert model.revision == model.old
    model.edit(rollout={"mode": "immediate"})
    model.load_until(lambda: model.revision == model.new)
    assert model.echo() == model.new


def test_a_slow_canary_gets_half_of_the_timeout_and_is_charged_with_the_error(declare):
    model = declare(**versioned(), timeoutSeconds=4)
    model.update("canary", ENDLESS, **versioned("Counting", step=0.7))
    assert model.echo() == model.old
    model.wait_for_count("error_codes:deadline_exceeded", 1)


def test_a_request_that_has_no_time_for_two_runs_is_not_given_to_the_canary(declare):
    model = declare(**versioned())
    model.update("canary", ENDLESS, **versioned(fails=2))
    assert revision_of(model.ask(2, parameters={"sleeps": 1.7})) == model.old  # This shows how slow it is.
    hurried = model.ask(1, parameters={"sleeps": 2.1}, headers={"Batchyard-Timeout": "4"})
    assert (hurried.status_code, revision_of(hurried)) == (200, model.old)
    assert model.echo() == model.new


def test_a_wait_behind_a_neighbour_is_not_held_against_the_canary(declare, callers, tmp_path):
    model, neighbour, gate = declare(**versioned(), timeoutSeconds=8), declare(**PROBE), Gate(tmp_path)
    model.update("canary", ENDLESS, **versioned(offset=0))
    blocked = callers.submit(neighbour.stack.answer, {"preprocess": gate.path}, neighbour.name)
    gate.reached()
    held, waiting = model.held_bytes(), callers.submit(model.echo)
    eventually(lambda: model.held_bytes() > held)
    time.sleep(4.5)  # The canary's half of the timeout runs out.
    gate.open()
    assert waiting.result() == model.old and blocked.result()
    eventually(lambda: model.count("dropped") + model.count("errors"))
    assert model.count("errors") == 0


def test_an_input_that_crashes_both_revisions_is_not_held_against_the_canary(declare):
    model = declare(**versioned(crashes=7))
    model.update("canary", ENDLESS, **versioned(crashes=7, offset=0))
    assert model.ask(7).status_code >= 500
    model.wait_for_count("shared_errors", 1)
    assert model.count("crashes") == 0


def test_requests_that_wait_for_a_canary_are_released_when_it_is_withdrawn(declare, callers):
    model = declare(**versioned(), timeoutSeconds=800)
    model.update("canary", ENDLESS, **versioned(offset=0), batching={"maxWaitMilliseconds": 60_000})
    waiting = callers.submit(model.echo)
    eventually(lambda: model.held_bytes())
    model.edit(**versioned(), batching={})
    assert waiting.result(30) == model.old


def test_a_fall_back_is_charged_to_the_rate_quota_once(declare):
    model = declare(**versioned(), quotas={"*": {"inputsPerSecond": 0.01}})
    model.update("canary", ENDLESS, **versioned(fails=1))
    assert model.echo() == model.old
    assert refusal(model.ask(1))[:2] == (429, "quota_exceeded")
    model.wait_for_count("errors", 1)


def test_a_keys_queue_quota_holds_for_both_revisions_together(declare, callers):
    model = declare(**versioned(), quotas={"*": {"maxQueued": 4}})
    model.update("canary", ENDLESS, **versioned(offset=0))
    responses = list(callers.map(lambda n: model.ask(n, parameters={"sleeps": 0.5}), range(8)))
    assert Counter(each.status_code for each in responses) == {200: 4, 429: 4}


@pytest.mark.parametrize(
    "edit", [versioned(crashes=1), {"parameters": {"crashes": 1}}], ids=["code", "defaults"]
)
def test_a_canary_that_crashes_is_rejected_early_and_opens_no_breaker(declare, edit):
    model = declare(**versioned())
    model.update("canary", ENDLESS | {"percent": 30}, **edit)
    why, answers = model.load_until_rejected(callers=3)
    assert "crashed one several times" in why
    assert answers.keys() == {model.old} == {model.echo()}


def test_a_neighbours_crash_is_not_the_canarys(declare):
    model, neighbour = declare(**versioned()), declare(**versioned(crashes=1))
    model.update("canary", ENDLESS, **versioned(offset=0))
    crashing = threading.Thread(target=neighbour.ask, args=[1])
    crashing.start()
    model.load_until(lambda: not crashing.is_alive(), callers=2)
    assert neighbour.ask(-1).status_code != 200 and eventually(lambda: model.count("requests"))
    assert (model.count("crashes"), model.count("errors")) == (0, 0)


def test_a_canary_of_new_parameters_answers_with_them(declare):
    model = declare(**versioned())
    model.update("canary", ENDLESS | {"percent": 50}, parameters={"offset": 7})

    def send():
        response = model.ask(1)
        return revision_of(response), response.json()["n"]

    assert model.load_until(lambda: model.count("requests") > 50, send).keys() == {
        (model.old, 1),
        (model.new, 8),
    }


def test_a_stream_falls_back_only_until_its_first_chunk(declare):
    model = declare(**versioned("Counting"))
    model.update("canary", ENDLESS, **versioned("Counting", fails=2, breaks_at=3))
    assert model.stream(2) == (model.old, [2, 3, 4, 5, 6], "end")
    assert model.stream(1) == (model.new, [1, 2, 3], "error")
    assert model.ask(1).json() == [{"n": each} for each in range(1, 6)]
    model.wait_for_count("errors", 3)


def test_a_stream_that_has_begun_outlasts_half_of_the_timeout_and_its_candidate(declare):
    model = declare(**versioned("Counting"), timeoutSeconds=8)
    model.update("canary", ENDLESS, **versioned("Counting", step=1.1))
    stream = model.stream(1, on_chunk=lambda: model.edit(**versioned("Counting")))
    assert stream == (model.new, [1, 2, 3, 4, 5], "end")
    assert model.rollout is None


def test_answers_that_a_route_cannot_render_fall_back(declare):
    model = declare(**versioned(answer=[0.5, 1]))
    model.update("canary", ENDLESS, **versioned(answer="no vector"))
    response = model.stack.post("/v1/embeddings", json={"model": model.name, "input": "a"})
    assert (response.json()["data"][0]["embedding"], revision_of(response)) == ([0.5, 1], model.old)
    model.wait_for_count("errors", 1)


def test_a_restart_of_redis_promotes_nothing_early(declare):
    model = declare(**versioned())
    model.update("canary", {"minRequests": 50}, **versioned(offset=0))
    assert {model.echo() for _ in range(40)} == {model.new}
    model.wait_for_count("requests", 40)
    model.redis.restart()
    eventually(model.redis.evidence)
    for _ in range(40):
        model.echo()
    eventually(lambda: model.count("requests") + model.count("dropped") >= 40)
    assert model.count("requests") <= 40 and model.revision == model.old
    model.load_until(lambda: model.revision == model.new)
