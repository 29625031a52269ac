"""Starts and stops stages on several simulated nodes. Each node is a separate shared-memory folder."""

from contextlib import ExitStack

import httpx
import pytest

from batchyard.broker.control_client import ControlClient
from batchyard.errors import BrokerUnavailable, SetupError
from batchyard.messages import ItemCounts, Stage
from tests.roles import LARGE, PASSWORD
from tests.servers import eventually, free_port, is_listening, make_certificate, running_redis

SUM = LARGE * (LARGE - 1) / 2


def reports(pool, stage):
    return [each for each in pool.control.pool_snapshot("shared").reports if each.stage is stage]


def wait_until_ready(pool, count):
    eventually(
        lambda: sum(each.accepts_work for each in pool.control.pool_snapshot("shared").reports) == count
    )


def readiness(port):
    eventually(lambda: is_listening(port))
    return httpx.get(f"http://127.0.0.1:{port}/readyz", trust_env=False, verify=False).status_code


@pytest.mark.parametrize("stage", [Stage.INFER, Stage.POSTPROCESS])
def test_the_last_process_of_a_node_finishes_what_only_it_can_read(pool, gate, callers, stage):
    pool.publish(probe={})
    pool.start("gateway", replay="false")
    processes = dict(zip(Stage, pool.start(*Stage), strict=True))
    wait_until_ready(pool, 3)
    first = callers.submit(pool.answer, {stage: gate.path})
    gate.reached()
    queued = callers.submit(pool.answer, [{"size": LARGE}] * 5)
    pool.wait_for_count(stage, ItemCounts(waiting=5, claimed=1))
    assert len(pool.tensor_files()) == 5
    processes[stage].terminate()
    gate.open()
    assert [each["sum"] for each in [first.result(), *queued.result()]] == [3] + [SUM] * 5
    assert processes[stage].wait(30) == 0


def test_a_stopping_process_waits_for_tensors_that_its_node_is_about_to_send(pool, gate, callers):
    pool.publish(probe={})
    pool.start("gateway", replay="false")
    _, infer, _ = pool.start(*Stage)
    wait_until_ready(pool, 3)
    late = callers.submit(pool.ask, {"size": LARGE, "preprocess": gate.path})
    gate.reached()
    infer.terminate()
    eventually(lambda: reports(pool, Stage.INFER)[0].is_draining)
    gate.open()
    assert late.result().json()["sum"] == SUM
    assert "shared memory" in late.result().headers["server-timing"]


def test_a_new_replica_is_not_ready_and_gets_no_tensors_until_it_has_loaded(pool, gate, tmp_path):
    pool.publish(pinned=True, probe={"load": gate.path})
    pool.start("gateway", "preprocess", "postprocess")
    pool.start("infer", monitor_port=(port := free_port()))
    gate.reached()
    eventually(lambda: [each.accepts_work for each in reports(pool, Stage.INFER)] == [False])
    assert readiness(port) == 503
    gate.open()
    eventually(lambda: readiness(port) == 200)


def test_a_replica_that_cannot_load_is_ready_only_if_no_other_can(pool):
    pool.publish(pinned=True, probe={})
    (healthy,) = pool.start("preprocess")
    wait_until_ready(pool, 1)
    pool.start("preprocess", env={"PROBE_WORKER": "raise"}, monitor_port=(port := free_port()))
    eventually(
        lambda: any(state.error for each in reports(pool, Stage.PREPROCESS) for state in each.models.values())
    )
    assert readiness(port) == 503
    healthy.terminate()
    eventually(lambda: readiness(port) == 200)


def test_a_replica_with_no_gpu_leaves_cold_models_to_one_that_works(pool):
    pool.publish(a={}, b={}, c={})
    pool.start("gateway", *Stage)
    pool.start("infer", device="cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    eventually(lambda: any(each.no_gpu for each in reports(pool, Stage.INFER)))
    wait_until_ready(pool, 3)
    assert [pool.answer(name, name)["say"] for name in "abc"] == list("abc")


@pytest.mark.parametrize("with_workers", [True, False], ids=["with workers", "alone"])
def test_a_replica_on_another_node_takes_over_the_backlog_of_one_that_is_stuck(
    pool, gate, callers, tmp_path, with_workers
):
    pool.publish(spec={"batching": {"maxSize": 2}}, probe={})
    pool.start("gateway", *Stage)
    wait_until_ready(pool, 3)
    stuck = callers.submit(pool.answer, {"infer": gate.path})
    gate.reached()
    bound_to_node = callers.submit(pool.answer, [{"size": LARGE}] * 4)
    pool.wait_for_count(Stage.INFER, ItemCounts(waiting=4, claimed=1))
    (worker,) = reports(pool, Stage.PREPROCESS)
    others = pool.start(*(Stage if with_workers else ["infer"]), shm_dir=tmp_path / "another-node")
    wait_until_ready(pool, 3 + len(others))
    # The worker learns of the new processes at a heartbeat, and every heartbeat changes its lease.
    with pool.redis_client() as redis:
        leases = set()
        eventually(lambda: leases.add(redis.get(f"batchyard:lease:{worker.process}")) or len(leases) > 2)

    answers = list(callers.map(pool.answer, [{"size": LARGE}] * 20))
    assert not stuck.done() and not bound_to_node.done()
    gate.open()
    assert {each["sum"] for each in answers + bound_to_node.result()} == {SUM}


def test_a_stage_reports_which_models_are_backpressured(pool, gate, callers):
    pool.publish(probe={})
    pool.start("gateway", *Stage, shm_size=4 * 2**20)
    stuck = callers.submit(pool.answer, {"infer": gate.path})
    gate.reached()
    flood = callers.submit(pool.answer, [{"size": LARGE}] * 20)
    eventually(lambda: reports(pool, Stage.PREPROCESS)[0].backpressured)
    gate.open()
    assert len([stuck.result(), *flood.result()]) == 21
    eventually(lambda: not reports(pool, Stage.PREPROCESS)[0].backpressured)


def test_a_gateway_that_is_told_to_stop_answers_for_a_while_and_sends_callers_away(pool):
    pool.publish()
    (gateway,) = pool.start("gateway", lame_duck_seconds=10)
    assert "connection" not in pool.get("/healthz").headers
    gateway.terminate()
    eventually(lambda: pool.get("/healthz").headers.get("connection") == "close", 10)
    assert pool.get("/healthz").status_code == 200
    gateway.kill()


def test_every_role_reaches_redis_over_tls_and_checks_its_certificate(pool, tmp_path):
    certificate, key = make_certificate(tmp_path, "DNS:localhost")
    files = "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-ca-cert-file", certificate
    with ExitStack() as exits:
        exits.enter_context(
            running_redis("--requirepass", PASSWORD, "--tls-port", port := free_port(), *files)
        )
        own = f"ssl_certfile={certificate}&ssl_keyfile={key}"
        url = f"rediss://localhost:{port}/2?{own}&ssl_ca_certs={certificate}"
        pool.control = ControlClient(url, PASSWORD)
        pool.publish(probe={})
        pool.start("gateway", *Stage, redis_url=url)
        assert pool.answer("safe")["say"] == "safe"
        for wrong in (f"rediss://localhost:{port}/2?{own}", url.replace("localhost", "127.0.0.1")):
            with pytest.raises(BrokerUnavailable, match="certificate verify failed"):
                ControlClient(wrong, PASSWORD).pool_snapshot("shared")
    with pytest.raises(SetupError, match="ssl_ca_certs names /absent, which is no file"):
        ControlClient("rediss://localhost?ssl_ca_certs=/absent")
