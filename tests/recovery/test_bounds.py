"""A model that hangs or crashes, wherever in its code, costs its neighbours no request."""

import time
from pathlib import Path

import pytest

from batchyard.messages import Stage
from tests.roles import worker_of
from tests.servers import eventually
from tests.stacks import probe, refusal, resource, served

UNRULY = Path(__file__).parent / "unruly"
GOOD = [served(probe(name, pool="shared")) for name in ("good", "cold")]


@pytest.fixture
def journal(tmp_path):
    """The file that gains a line whenever a model begins to hang."""
    return tmp_path / "journal"


@pytest.fixture
def bad(journal):
    """A function that returns the registry entry of a model that hangs in the given step."""

    def bad(hang, gil=False, name="bad"):
        options = {"hang": hang, "gil": gil, "journal": str(journal)}
        model = "stuck:Unruly" if hang == "import" else "unruly:Unruly"
        custom = {"model": model, "processor": "unruly:Steps", "options": options}
        spec = {"source": f"file://{UNRULY}", "custom": custom, "pool": "shared", "timeoutSeconds": 600}
        return served(resource(name, **spec))

    return bad


def test_a_load_that_never_returns_is_refused_and_frees_a_full_cache_without_a_restart(
    pool, callers, bad, journal
):
    steps = ["import", "memory_bytes", "processor"]
    pool.control.publish([*GOOD, *(bad(step, name=step.replace("_", "-")) for step in steps)])
    stages = pool.start(*Stage, env={"UNRULY_JOURNAL": str(journal)}, max_models=1, load_seconds=3)
    pool.start("gateway")
    pool.answer(1, "good")
    workers = list(map(worker_of, stages))
    hung = [callers.submit(pool.ask, 1, step.replace("_", "-")) for step in steps]
    eventually(lambda: journal.exists() and set(journal.read_text().split()) == set(steps))
    assert pool.answer("hello", "cold")["say"] == "hello"
    why = "the model cannot be loaded: its load took over 3 s (BATCHYARD_LOAD_SECONDS allows more)"
    assert [refusal(each.result()) for each in hung] == [(503, "model_unavailable", why)] * 3
    assert list(map(worker_of, stages)) == workers


def test_a_load_that_holds_the_gil_is_ended_and_not_tried_again_until_its_model_is_recreated(
    pool, callers, bad, journal
):
    pool.control.publish([*GOOD, bad("load", gil=True)])
    pool.start("gateway", *Stage, load_seconds=25)
    hung = callers.submit(pool.ask, 1, "bad")
    eventually(journal.exists)
    assert pool.answer("hello", "cold")["say"] == "hello"
    for response in (hung.result(), pool.ask(1, "bad")):
        status, _, message = refusal(response)
        assert (status, "its load held the GIL for" in message) == (503, True)
    assert journal.read_text() == "load\n"

    revision = bad("load", gil=True).revision.id
    pool.control.publish(GOOD)

    def errors():
        reports = pool.control.pool_snapshot("shared").reports
        return [each.models[revision].error for each in reports if revision in each.models]

    eventually(lambda: not any(errors()))
    pool.control.publish([*GOOD, bad("load", gil=True)])
    eventually(lambda: pool.info("bad").get("name"))
    callers.submit(pool.ask, 1, "bad")
    eventually(lambda: journal.read_text() == "load\nload\n")
    pool.control.publish(GOOD)
    assert pool.answer("after", "good")["say"] == "after"


@pytest.mark.parametrize("gil", [False, True])
def test_a_close_that_never_returns_frees_a_full_cache_and_is_not_called_again(pool, bad, journal, gil):
    pool.control.publish([*GOOD, bad("close", gil)])
    pool.start("gateway", *Stage, max_models=1, load_seconds=60)
    pids = [pool.answer(1, model)["pid"] for model in ("bad", "cold", "bad", "good")]
    assert journal.read_text() == "close\n"
    assert (pids[0] != pids[1], len(set(pids[1:]))) == (gil, 1)


def test_a_close_that_never_returns_does_not_keep_a_process_from_stopping(pool, bad, journal):
    pool.control.publish([bad("close")])
    infer, *_ = pool.start("infer", "preprocess", "postprocess", "gateway", load_seconds=30)
    pool.answer(1, "bad")
    infer.terminate()
    assert (infer.wait(60), journal.read_text()) == (0, "close\n")


def test_deleting_a_model_ends_its_hung_first_call(pool, callers, bad, journal):
    steps = ["predict", "preprocess"]  # The two hang side by side, in different stages.
    pool.control.publish([*GOOD, *(bad(step, gil=step == "predict", name=step) for step in steps)])
    pool.start("gateway", *Stage)
    hung = []
    for step in steps:
        hung.append(callers.submit(pool.ask, 1, step))
        eventually(lambda step=step: journal.exists() and step in journal.read_text())
    pool.control.publish(GOOD)
    assert pool.answer("hello", "good")["say"] == "hello"  # Its deadline comes long before the call's limit.
    for step, each in zip(steps, hung, strict=True):
        assert refusal(each.result())[2] == f"the model '{step}' was removed before it answered"
    deaths = [each.last_death for each in pool.control.pool_snapshot("shared").reports if each.last_death]
    assert [each.endswith("in one call (its model was deleted)") for each in deaths] == [True, True]


def test_the_next_process_reloads_a_quick_model_in_use_before_a_slow_pinned_one(pool):
    pool.control.publish([*GOOD, served(probe("slow", {"load": 10.0}, pool="shared"), pinned=True)])
    infer, *_ = pool.start("infer", "preprocess", "postprocess", "gateway")
    pool.answer(1, "slow")
    pool.answer(1, "good")

    def loaded(*, is_replacement):
        reports = [each for each in pool.control.pool_snapshot("shared").reports if each.stage is Stage.INFER]
        states = [each.models for each in reports if bool(each.last_death) == is_replacement]
        return {id for each in states for id, state in each.items() if state.state == "loaded"}

    eventually(lambda: len(loaded(is_replacement=False)) == 2)
    for _ in range(10):  # The working set is noted at each heartbeat, and written with the next call.
        time.sleep(0.2)
        pool.answer(1, "good")
    worker_of(infer).kill()
    assert eventually(lambda: loaded(is_replacement=True)) == {GOOD[0].revision.id}


def test_a_stream_of_killing_items_is_never_blamed_on_a_neighbours_slow_load(pool, callers):
    pool.publish(killer={}, slow={"load": 2.0})
    pool.start("gateway", *Stage)
    pool.answer(1, "killer")
    answers, killers = [], []
    for number in range(5):
        answers.append(callers.submit(pool.answer, number, "slow"))
        killers.append(callers.submit(pool.ask, {"infer": "kill"}, "killer"))
        time.sleep(0.5)
    assert [each.result()["say"] for each in answers] == list(range(5))
    for each in killers:
        status, _, message = refusal(each.result())
        assert status in (500, 503) and "cannot be loaded" not in message
