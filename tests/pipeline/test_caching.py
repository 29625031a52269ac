"""Checks what callers see of a pool that has more models than its cache can hold."""

import pytest

from tests.servers import eventually
from tests.stacks import model_pool, probe, refusal, save, serving

MIB = 2**20


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    options = {
        "a": {"factor": 2},
        "b": {"factor": 3},
        "c": {"factor": 4},
        "broken": {"load": "raise"},
        "huge": {"memory": 300 * MIB},
        "silent": {"ballast": 100 * MIB},
        "narrow": {"fits": 3},
        "hog": {"hog": True},
        "in-load": {"cramped": "load"},
        "in-predict": {"cramped": "predict"},
        "hopeless": {"fits": 0},
    }
    file = save(
        tmp_path_factory.mktemp("pool") / "models.yaml",
        model_pool(cache={"maxModels": 3, "maxMemory": "256Mi"}),
        probe("kept", pool="shared", pinned=True, aliases=["org/load"]),
        *(probe(name, each, pool="shared", aliases=[f"org/{name}"]) for name, each in options.items()),
    )
    with serving(file) as stack:
        stack.wait_until_loaded("kept")
        yield stack


@pytest.fixture
def pool(shared):
    for name in loaded(shared) - {"kept"}:
        assert shared.post(f"/models/{name}/unload").json()["state"] == "cold"
    return shared


def loaded(stack):
    return {each["name"] for each in stack.get("/models").json()["models"] if each["state"] == "loaded"}


def test_models_are_loaded_when_called_and_the_least_recently_used_makes_room(pool):
    assert loaded(pool) == {"kept"}
    assert [pool.answer({"size": 2}, name)["sum"] for name in "abac"] == [2, 3, 2, 4]
    eventually(lambda: loaded(pool) == {"kept", "a", "c"})
    assert pool.info("kept")["loads"] == 1


def test_callers_of_a_cold_model_share_one_load_whichever_name_they_use(pool, callers):
    before = pool.info("a")["loads"]
    assert len(list(callers.map(lambda name: pool.answer(1, name), ["a", "org/a"] * 20))) == 40
    eventually(lambda: pool.info("a")["state"] == "loaded")
    assert pool.info("org/a")["loads"] == before + 1


def test_load_and_unload_answer_when_they_are_done(pool):
    warm = pool.post("/models/org/b/load").json()
    assert (warm["name"], warm["state"], warm["memory_bytes"]) == ("b", "loaded", 1024)
    assert pool.post("/models/b/load").json() == warm
    for _ in range(2):
        cold = pool.post("/models/b/unload").json()
        assert (cold["state"], cold["memory_bytes"], cold["loads"]) == ("cold", None, warm["loads"])
    assert pool.answer({"size": 2}, "b")["sum"] == 3


def test_an_unload_lets_the_running_batch_end(pool, gate, callers):
    running = callers.submit(pool.answer, {"infer": gate.path, "say": "kept"}, "a")
    gate.reached()
    eventually(lambda: pool.info("a")["state"] == "loaded")
    timed_out = pool.post("/models/a/unload", headers={"Batchyard-Timeout": "0.3"})
    assert refusal(timed_out)[2] == "no answer in 0.3 s: a batch or a load was still running"
    gate.open()
    assert running.result()["say"] == "kept"
    eventually(lambda: pool.info("a")["state"] == "cold")


def test_a_load_does_not_wait_for_the_end_of_another_models_batch(pool, gate, callers):
    callers.submit(pool.answer, {"infer": gate.path}, "kept")
    gate.reached()
    waiting = callers.submit(pool.answer, {"size": 2}, "c")
    eventually(lambda: pool.info("c")["state"] == "loaded")
    gate.open()
    assert waiting.result()["sum"] == 4


def test_the_default_limit_refuses_only_a_model_that_shares_its_pool(tmp_path):
    vast = {"memory": 2**50}
    models = [probe("alone", vast), probe("one", vast, pool="shared"), probe("other", pool="shared")]
    with serving(save(tmp_path / "models.yaml", model_pool(), *models)) as stack:
        assert stack.answer("a", "alone")["say"] == "a"
        assert "it needs 1024 TiB" in refusal(stack.ask("a", "one"))[2]


def test_callers_of_a_broken_revision_wait_for_its_update_or_hear_why_that_failed_too(
    tmp_path, gate, callers
):
    with serving(file := save(tmp_path / "models.yaml", probe(options={"load": "raise"}))) as stack:
        assert refusal(stack.ask(1))[2].endswith("load broke")
        save(file, probe(options={"load": "exit"}))
        eventually(lambda: refusal(stack.ask(1))[2].endswith("nor can its update: infer: SystemExit: 3"))
        save(file, probe(options={"load": gate.path}))
        gate.reached()
        waiting = callers.submit(stack.answer, "mended")
        with pytest.raises(TimeoutError):
            waiting.result(0.5)
        gate.open()
        assert waiting.result()["say"] == "mended"


def test_what_load_and_unload_cannot_do_is_explained(pool):
    assert refusal(pool.post("/models/kept/unload"))[:2] == (409, "model_pinned")
    assert refusal(pool.post("/models/nowhere/load"))[:2] == (404, "unknown_model")
    expected = (503, "model_unavailable", "the model cannot be loaded: RuntimeError: load broke")
    assert refusal(pool.post("/models/broken/load")) == refusal(pool.ask(1, "broken")) == expected
    assert (pool.info("broken")["state"], pool.info("broken")["error"]) == (
        "failed",
        "RuntimeError: load broke",
    )


def test_an_alias_that_ends_in_load_is_still_a_name(pool):
    assert pool.answer("run", "org/load")["say"] == "run"


def test_a_model_larger_than_the_cache_is_refused_with_both_figures(pool):
    status, _, message = refusal(pool.ask(1, "huge"))
    assert (status, "it needs 300 MiB, and the cache holds 256 MiB" in message) == (503, True)


def test_a_model_that_does_not_say_what_it_takes_is_measured(pool):
    assert pool.post("/models/silent/load").json()["memory_bytes"] == pytest.approx(100 * MIB, rel=0.05)


def test_a_batch_that_runs_out_of_memory_is_made_shorter(pool):
    answers = pool.answer(list(range(200)), "narrow")
    assert [each["say"] for each in answers] == list(range(200))
    assert max(each["batch"] for each in answers) in (2, 3)
    assert "narrow ran out of memory in a batch of" in pool.log()


@pytest.mark.parametrize("name", ["in-load", "in-predict"])
def test_a_load_or_a_single_item_that_runs_out_of_memory_evicts_another_model(pool, name):
    pool.answer(1, "hog")
    assert pool.answer("fits", name)["say"] == "fits"
    eventually(lambda: loaded(pool) == {"kept", name})


def test_an_item_that_fits_in_no_memory_gets_the_cause(pool):
    status, _, message = refusal(pool.ask(1, "hopeless"))
    assert (status, message.startswith("MemoryError: Unable to allocate")) == (500, True)
    assert pool.info("kept")["state"] == "loaded"
