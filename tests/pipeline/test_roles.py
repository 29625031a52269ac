"""Starts the gateway and the stages one by one, as pods do."""

import signal
import subprocess
import time

import pytest

from batchyard.messages import ItemCounts, Stage
from batchyard.policy.evictions import IDLE_SECONDS
from tests.roles import LARGE
from tests.servers import eventually
from tests.stacks import refusal


def test_one_infer_process_serves_more_models_than_it_can_hold(pool, callers):
    pool.publish(**{f"m{factor}": {"factor": factor} for factor in range(5)})
    pool.start("gateway", *Stage, max_models=2)
    factors = [number % 5 for number in range(60)]
    answers = list(callers.map(lambda factor: pool.answer({"size": 2}, f"m{factor}"), factors))
    assert [answer["sum"] for answer in answers] == factors
    assert len({answer["pid"] for answer in answers}) == 1
    for name in ("m0", "m1", "m2", "m1", "m3"):
        time.sleep(2 * IDLE_SECONDS)  # Otherwise a model that looks busy could outlast a newer one.
        pool.answer({}, name)

    def in_infer():
        (report,) = [
            report for report in pool.control.pool_snapshot("shared").reports if report.stage is Stage.INFER
        ]
        return [state for state in report.models.values() if state.state == "loaded"]

    eventually(lambda: len(in_infer()) == 2)
    eventually(
        lambda: [pool.info(name)["state"] for name in ("m1", "m2", "m3")] == ["loaded", "cold", "loaded"]
    )


def test_a_model_that_loads_slowly_or_not_at_all_delays_no_other(pool, gate, callers):
    pool.publish(good={}, broken={"load": "raise"})
    pool.start("gateway", *Stage)
    expected = (503, "model_unavailable", "the model cannot be loaded: RuntimeError: load broke")
    assert refusal(pool.ask({"size": LARGE}, "broken")) == expected
    pool.answer(1, "good")
    pool.publish(good={}, slow={"load": gate.path})
    slow = callers.submit(pool.answer, "late", "slow")
    gate.reached()
    assert pool.answer("soon", "good")["say"] == "soon"
    eventually(lambda: pool.info("slow")["state"] == "loading")
    gate.open()
    assert slow.result()["say"] == "late"


def test_an_item_is_run_by_the_revision_that_admitted_it(pool, gate, callers):
    pool.publish(probe={"factor": 2})
    pool.start("gateway", *Stage)
    old = callers.submit(pool.answer, {"size": 2, "preprocess": gate.path})
    gate.reached()
    pool.publish(probe={"factor": 3})
    new = callers.submit(pool.answer, {"size": 2})
    gate.open()
    assert (old.result()["sum"], new.result()["sum"]) == (2, 3)


def test_stages_that_share_no_memory_send_tensors_through_redis(pool, tmp_path):
    pool.publish(probe={})
    pool.start("gateway", "preprocess", "postprocess")
    pool.start("infer", shm_dir=tmp_path / "another-node")
    pool.wait_for_processes(3)
    response = pool.ask({"size": LARGE})
    assert response.json()["sum"] == LARGE * (LARGE - 1) / 2
    assert response.headers["server-timing"].count(", Redis") == 2


def test_a_second_worker_takes_what_a_busy_one_leaves(pool, gate, callers):
    pool.publish(probe={})
    pool.start("gateway", "preprocess", *Stage)
    stuck = callers.submit(pool.answer, {"preprocess": gate.path})
    gate.reached()
    assert [pool.answer(number)["say"] for number in range(5)] == list(range(5))
    assert pool.control.pool_snapshot("shared").counts[Stage.PREPROCESS] == ItemCounts(waiting=0, claimed=1)
    gate.open()
    assert stuck.result()["sum"] == 3


def test_a_worker_that_cannot_load_leaves_the_items_to_one_that_can(pool):
    pool.publish(pinned=True, probe={})
    pool.start("gateway", *Stage)
    pool.wait_until_loaded("probe")
    pool.start("preprocess", env={"PROBE_WORKER": "raise"})
    eventually(
        lambda: any(
            s.error for each in pool.control.pool_snapshot("shared").reports for s in each.models.values()
        )
    )
    assert [pool.answer(number)["say"] for number in range(30)] == list(range(30))
    assert pool.info()["state"] == "loaded"


def test_removing_a_model_answers_its_callers_and_frees_its_memory(pool, gate, callers):
    pool.publish(probe={"load": gate.path})
    _, preprocess, _ = pool.start("gateway", "preprocess", "infer")
    pool.wait_for_processes(2)
    waiting = callers.submit(pool.ask, [{"size": LARGE}] * 3)
    eventually(lambda: len(pool.tensor_files()) == 3)
    pool.publish()
    preprocess.terminate()
    preprocess.wait(30)
    assert pool.tensor_files() == []
    assert refusal(waiting.result()) == (
        404,
        "unknown_model",
        "the model 'probe' was removed before it answered",
    )


@pytest.mark.parametrize("role", ["gateway", *Stage])
def test_on_sigterm_a_role_finishes_what_it_holds(pool, gate, callers, role):
    pool.publish(probe={})
    processes = dict(zip(["gateway", *Stage], pool.start("gateway", *Stage), strict=True))
    held = callers.submit(pool.answer, {"infer" if role == "gateway" else role: gate.path, "say": "kept"})
    gate.reached()
    processes[role].terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        processes[role].wait(0.5)
    gate.open()
    assert held.result()["say"] == "kept"
    assert processes[role].wait(30) in (0, -signal.SIGTERM if role == "gateway" else 0)
    assert role not in [report.stage for report in pool.control.pool_snapshot("shared").reports]
