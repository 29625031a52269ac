"""Tests each pod's own metrics and its log."""

import json

from tests.e2e import cluster
from tests.monitoring.prometheus import total

SCRAPE = """python -c 'import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())' \
    "http://${POD_ADDRESS:-127.0.0.1}:19731/metrics"
"""


def test_every_role_serves_metrics_on_its_own_port_and_logs_json(apply, post_cat):
    apply("watched", {"source": "pvc://models/microsoft/resnet-50", "engine": "torch"})
    cluster.wait_for("watched", "Ready")
    cluster.answer(post_cat("watched"))
    for stage in cluster.STAGES:
        text = cluster.execute(f"watched-{stage}", SCRAPE)
        assert total(text, "stage_work_seconds_count", pool="watched", stage=stage, model="watched") == 1
    assert total(cluster.execute("batchyard-gateway", SCRAPE), "replicas", pool="watched") == 3
    assert total(cluster.execute("batchyard-operator", SCRAPE), "desired_replicas", pool="watched") == 3

    (line,) = (
        each
        for each in cluster.logs(cluster.pod_of("watched-infer")).splitlines()
        if "loaded watched" in each
    )
    assert json.loads(line)["role"] == "watched-infer"
