"""Runs a real Prometheus, and reads the queries and alert rules that the chart gives it."""

import json
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.servers import eventually, free_port, is_listening, running

ROOT = Path(__file__).parents[2]
ALERTS, DASHBOARD = (
    ROOT / "charts/batchyard/monitoring" / each for each in ("alerts.yaml", "dashboard.json")
)
PROMETHEUS, PROMTOOL = (
    shutil.which(name, path=ROOT / "build/prometheus/usr/bin") or shutil.which(name)
    for name in ("prometheus", "promtool")
)

needs_prometheus = pytest.mark.skipif(not (PROMETHEUS and PROMTOOL), reason="needs Prometheus and promtool")


def panel_queries():
    """Return the dashboard's queries as Grafana sends them when every variable is set to All."""
    panels = json.loads(DASHBOARD.read_text())["panels"]
    queries = (target["expr"] for panel in panels for target in panel.get("targets", []))
    return [re.sub(r"\$\w+", ".*", each.replace("$__rate_interval", "10m")) for each in queries]


def variable_selectors():
    variables = json.loads(DASHBOARD.read_text())["templating"]["list"]
    return [re.sub(r"\$\w+", ".*", each["query"]) for each in variables if each["type"] == "query"]


def alert_rules():
    return [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]


def total(text, name, **labels):
    """Return the sum of a metric's samples in a scrape that have these labels."""
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return sum(
        each.value
        for each in samples
        if each.name == f"batchyard_{name}" and labels.items() <= each.labels.items()
    )


class Prometheus(httpx.Client):
    def query(self, expression):
        answer = self.get("/api/v1/query", params={"query": expression}).json()
        assert answer["status"] == "success", answer
        return answer["data"]["result"]

    def value(self, expression):
        return sum(float(each["value"][1]) for each in self.query(expression))


@contextmanager
def scraping(ports, folder):
    targets = {"targets": [f"127.0.0.1:{port}" for port in ports], "labels": {"namespace": "here"}}
    config = {
        "global": {"scrape_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "batchyard", "static_configs": [targets]}],
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    port = free_port()
    command = [PROMETHEUS, f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data"]
    with (
        running([*command, f"--web.listen-address=127.0.0.1:{port}"], stderr=subprocess.DEVNULL),
        Prometheus(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as prometheus,
    ):
        eventually(lambda: is_listening(port) and prometheus.get("/-/ready").is_success)
        yield prometheus
