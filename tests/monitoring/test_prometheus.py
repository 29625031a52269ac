"""Prometheus scrapes two gateways and three stages, each on its own port, as it scrapes pods."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from prometheus_client import REGISTRY

import batchyard_operator.metrics  # noqa: F401  (Importing it registers the operator's metrics.)
from tests.checkpoints import tiny_encoder
from tests.monitoring.prometheus import (
    PROMTOOL,
    ROOT,
    alert_rules,
    needs_prometheus,
    panel_queries,
    scraping,
    total,
    variable_selectors,
)
from tests.roles import LARGE, Pool
from tests.servers import eventually, free_port
from tests.stacks import Client, probe, resource, served

pytestmark = needs_prometheus

STAGES = ("preprocess", "infer", "postprocess")


@pytest.fixture(scope="module")
def ports():
    return {role: free_port() for role in ("gateway", "other gateway", *STAGES)}


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory, ports):
    """Send a known mix of requests, and yield a Prometheus that has scraped the counts of them all."""
    folder = tmp_path_factory.mktemp("scraped")
    with ExitStack() as exits, Pool(folder, exits) as first, Client(free_port()) as second:
        text = resource(
            "text", source=f"file://{tiny_encoder(folder / 'text')}", engine="torch", pool="shared"
        )
        text["spec"] |= {
            "task": "feature-extraction",
            "batching": {"maxSize": 3, "fixedSize": True, "maxWaitMilliseconds": 2000},
        }
        models = [probe("a", pool="shared", aliases=["also-a"]), probe("b", pool="shared"), text]
        first.control.publish(list(map(served, [*models, probe("broken", {"load": "raise"}, pool="shared")])))
        for role, port in ports.items():
            more = {"port": second.port} if role == "other gateway" else {}
            first.start(role.split()[-1], monitor_port=port, **more)
        prometheus = exits.enter_context(scraping(ports.values(), folder))
        first.wait_for_processes(3)

        assert first.answer([1, 2, 3], "a") and first.answer("the cat", "text")
        assert first.ask({"infer": "kill"}, "b").status_code == 500
        assert first.ask(1, "broken").status_code == 503
        eventually(lambda: prometheus.value("count(batchyard_stage_work_seconds_count{model='text'})") == 3)
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(lambda n: (first, second)[n % 2].answer({"size": LARGE}, "also-a"), range(100)))
        assert second.ask({"preprocess": "refuse"}, "a").status_code == 422
        assert first.ask({"postprocess": "raise"}, "a").status_code == 500
        assert (
            first.answer(["the", "cat", "the cat sat"], "text") and first.post("/models/a/unload").is_success
        )
        for number in range(20):
            assert second.ask(1, f"made-up-{number}").status_code == 404
        eventually(lambda: prometheus.value("batchyard_requests_total") == 127)
        eventually(lambda: prometheus.value("batchyard_cache_evictions_total{model='a', stage='infer'}"))
        eventually(lambda: prometheus.value("batchyard_stage_work_seconds_count{model='text'}") == 12)
        yield prometheus


def scrape(port):
    return httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False, verify=False, timeout=60).text


def families(ports):
    """Return the type of every metric, including the operator's, by the name in its `TYPE` line."""
    found = dict(re.findall(r"# TYPE (batchyard_\w+) (\w+)", "".join(map(scrape, ports.values()))))
    for each in REGISTRY.collect():
        if each.name.startswith("batchyard_"):
            found[each.name + "_total" * (each.type == "counter")] = each.type
    return found


def test_the_counts_equal_the_requests_that_were_sent(prometheus):
    found = prometheus.query("sum by (model, status, outcome) (batchyard_requests_total) > 0")
    counts = {(e["metric"].get("model"), e["metric"]["outcome"]): float(e["value"][1]) for e in found}
    assert counts == {
        ("a", "ok"): 101,
        ("a", "invalid_input"): 1,
        ("a", "model_error"): 1,
        ("b", "model_error"): 1,
        ("broken", "model_unavailable"): 1,
        ("text", "ok"): 2,
        (None, "unknown_model"): 20,
    }
    assert prometheus.value("batchyard_request_seconds_count") == 103


def test_each_stage_counts_the_items_that_it_passed_on_through_the_deaths_of_its_process(prometheus):
    def by_stage(name):
        return [prometheus.value(f"batchyard_{name}{{stage='{stage}', model=~'a|'}}") for stage in STAGES]

    assert by_stage("stage_wait_seconds_count") == by_stage("stage_work_seconds_count") == [104, 104, 103]
    assert by_stage("batch_size_sum") == [0, 104, 0]
    assert by_stage("process_restarts_total") == [0, 3, 0]
    assert prometheus.value("batchyard_replays_total{model='b'}") == 2
    assert prometheus.value("batchyard_cache_loads_total{stage='infer', model='a', outcome='ok'}") == 2
    assert prometheus.value("batchyard_cache_loads_total{model='broken', outcome='failed'}") >= 1
    assert prometheus.value("batchyard_tensor_transfers_total{route='shared_memory'}") == 200


def test_padding_and_busy_time_are_counted(prometheus):
    real, padding = (
        prometheus.value(f"batchyard_tokens_total{{kind='{kind}'}}") for kind in ("input", "padding")
    )
    assert (real, padding, prometheus.value("batchyard_filler_items_total")) == (3 * 4 + 3 + 3 + 5, 2 + 2, 2)
    assert prometheus.value("batchyard_device_busy_seconds_total") > 0


def test_callers_add_no_series(prometheus, ports):
    assert "made-up" not in scrape(ports["other gateway"]) and "also-a" not in scrape(ports["gateway"])
    assert total(scrape(ports["other gateway"]), "requests_total") == 71


def test_every_query_names_metrics_that_exist(prometheus, ports):
    existing = families(ports)
    existing |= {
        name + part: kind
        for name, kind in existing.items()
        for part in ("_bucket", "_sum", "_count")
        if kind == "histogram"
    }
    for query in [*panel_queries(), *variable_selectors(), *(rule["expr"] for rule in alert_rules())]:
        assert set(re.findall(r"batchyard_\w+", query)) <= existing.keys(), query


def test_every_panel_but_the_operators_draws_something(prometheus):
    """No model here has a rollout, so `test_rollout_metrics` checks those panels."""
    elsewhere = {"batchyard_rollout_", *(each.name for each in REGISTRY.collect())}
    for query in panel_queries():
        if prometheus.query(query) == [] and not any(name in query for name in elsewhere):
            eventually(lambda query=query: prometheus.query(query), 10)


def test_promtool_finds_no_fault_in_any_scrape(prometheus, ports):
    for port in ports.values():
        done = subprocess.run(
            [PROMTOOL, "check", "metrics"], input=scrape(port), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr


def test_the_manual_lists_every_metric_and_alert_and_no_other(prometheus, ports):
    page = (ROOT / "docs/monitoring.md").read_text()
    cells = "".join(re.findall(r"^\| (.*?) \|", page, re.MULTILINE))
    assert set(re.findall(r"`(batchyard_\w+)`", cells)) == families(ports).keys()
    assert set(re.findall(r"`(Batchyard\w+)`", cells)) == {rule["alert"] for rule in alert_rules()}
