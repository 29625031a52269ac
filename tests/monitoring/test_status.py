"""Checks `GET /status` and the gauges, with several gateways and with parts missing."""

import re
from functools import partial

from batchyard.registry.keys import digest
from tests.monitoring.prometheus import total
from tests.roles import LARGE
from tests.servers import eventually, free_port, is_listening
from tests.stacks import Client, probe, served

STAGES = ("preprocess", "infer", "postprocess")


def the_pool(client, **options):
    (found,) = client.get("/status", **options).json()["pools"]
    return found


def test_any_gateway_shows_the_traffic_of_all_and_only_the_models_of_the_callers_key(pool):
    secret = served(probe("secret", pool="shared"), keys=(digest(b"key"),), pinned=True)
    pool.control.publish([served(probe("open", pool="shared")), secret])
    with Client(free_port()) as idle:
        pool.start("gateway", *STAGES)
        pool.start("gateway", port=idle.port)
        eventually(lambda: pool.answer({"postprocess": 0.05}, "open") and the_pool(idle)["traffic"]["p50_ms"])
        traffic = the_pool(idle)["models"][0]["traffic"]
        assert traffic["requests_per_second"] > 0 and traffic["stages"]["postprocess"]["work_ms"] >= 50

        def cached(**options):
            (replica,) = the_pool(idle, **options)["crews"]["infer"]["replicas"]
            return [each["model"] for each in replica["cache"]]

        eventually(lambda: cached(headers={"authorization": "Bearer key"}) == ["open", "secret"])
        assert "secret" not in idle.get("/status").text
        assert idle.get("/metrics").status_code == 401


def test_a_stage_that_answers_nothing_is_found_by_where_the_items_wait(pool, gate, callers):
    pool.publish(pinned=True, probe={}, quiet={})
    pool.start("gateway", *STAGES)
    pool.wait_until_loaded("probe")
    first = callers.submit(pool.answer, {"infer": gate.path})
    gate.reached()
    eventually(lambda: [each["traffic"]["slowest"] for each in the_pool(pool)["models"]] == ["infer", None])
    rest = callers.submit(pool.answer, [{"size": LARGE}] * 5)
    traffic = eventually(lambda: (t := the_pool(pool)["traffic"])["stages"]["infer"]["queued"] == 5 and t)
    assert (traffic["slowest"], traffic["p50_ms"]) == ("infer", None)
    text = pool.get("/metrics").text
    assert total(text, "queue_depth", model="probe", stage="infer") == 5
    assert total(text, "running_items", stage="infer") == 1
    assert total(text, "shared_memory_bytes") >= 5 * 4 * LARGE
    gate.open()
    assert first.result() and rest.result()


def test_backpressure_is_marked_and_counts_against_the_stage_that_is_full(pool, gate, callers):
    pool.publish(pinned=True, spec={"batching": {"maxSize": 1}}, probe={})
    pool.start("gateway", *STAGES, shm_size="4MiB")
    pool.wait_until_loaded("probe")
    first = callers.submit(pool.answer, {"infer": gate.path})
    gate.reached()
    rest = callers.submit(pool.ask, [{"size": 10 * LARGE}] * 60)
    eventually(lambda: the_pool(pool)["traffic"]["stages"]["preprocess"]["held_up"])
    traffic = eventually(lambda: (t := the_pool(pool)["traffic"])["slowest"] and t)
    assert traffic["stages"]["preprocess"]["queued"] > 30 and traffic["slowest"] == "infer"
    gate.open()
    assert first.result()
    assert re.match(r'preprocess-wait;dur=\d+;desc="held up", ', rest.result().headers["server-timing"])


def test_a_model_that_only_misses_its_deadlines_is_slow_in_the_stage_that_had_its_items(pool):
    pool.publish(pinned=True, probe={})
    pool.start("gateway", *STAGES)
    pool.wait_until_loaded("probe")

    def timed():
        assert pool.ask({"postprocess": 1.5}, headers={"batchyard-timeout": "1"}).status_code == 504
        traffic = the_pool(pool)["traffic"]
        return traffic["p95_ms"] and traffic["slowest"] == "postprocess" and traffic

    traffic = eventually(timed)
    assert traffic["p95_ms"] > 950 and traffic["errors_per_second"] == traffic["requests_per_second"]


def test_counts_go_on_when_a_whole_container_is_killed(pool, tmp_path):
    pool.publish(probe={})
    for restarts in range(3):
        (supervisor,) = pool.start("preprocess", monitor_port=(port := free_port()))
        eventually(partial(is_listening, port))
        with Client(port) as monitor:
            eventually(lambda: monitor.get("/readyz").is_success)
            assert total(monitor.get("/metrics").text, "process_restarts_total") == restarts
        supervisor.kill()  # Its child dies with it.
        supervisor.wait()
    assert len(list(tmp_path.rglob("*.metrics"))) == 1


def test_while_redis_is_down_the_counts_are_still_served(pool):
    pool.publish(probe={})
    pool.start("gateway")
    assert pool.ask(1, "none").status_code == 404
    assert total(pool.get("/metrics").text, "redis_up") == 1
    pool.redis.close()
    text = pool.get("/metrics").text
    assert (total(text, "redis_up"), total(text, "requests_total")) == (0, 1)
    assert pool.get("/status").json()["code"] == "broker_unavailable"


def test_a_folder_for_metrics_that_cannot_be_written_stops_no_request(pool, tmp_path):
    (tmp_path / "file").touch()
    pool.publish(probe={})
    pool.start("gateway", *STAGES, metrics_dir=tmp_path / "file/metrics")
    assert pool.answer("hello")["say"] == "hello"
    assert total(pool.get("/metrics").text, "requests_total", outcome="ok") == 1
