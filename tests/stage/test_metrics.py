"""The stages' histograms must look like prometheus_client's own, and their counts must survive a crash."""

import subprocess
import sys

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from batchyard.telemetry.prometheus import SECONDS_BUCKETS, BulkHistogram, render_stage_metrics

AMOUNTS = [0, 0.001, 0.002, 0.5, 0.5, 1, 7, 1000]

STAGE = """
import os, sys
from pathlib import Path
from batchyard.stage import metrics

metrics.start("pool", "infer", Path(sys.argv[1]), is_restart=False)
metrics.of("model").record_batch(3, 0)
os._exit(0)
"""


def families(text):
    return {family.name: family for family in text_string_to_metric_families(text.decode())}


def test_a_bulk_histogram_is_exported_exactly_as_an_ordinary_one():
    ours, theirs = CollectorRegistry(), CollectorRegistry()
    bulk = BulkHistogram("times", "Help", ["model"], registry=ours, buckets=SECONDS_BUCKETS)
    plain = Histogram("times", "Help", ["model"], registry=theirs, buckets=SECONDS_BUCKETS)
    bulk.labels("busy").observe_all(AMOUNTS)
    for amount in AMOUNTS:
        plain.labels("busy").observe(amount)
    bulk.labels("idle")
    plain.labels("idle")
    assert generate_latest(ours) == generate_latest(theirs)


def test_a_replacement_process_adds_to_the_same_counts_and_files(tmp_path):
    files = []
    for _ in range(2):
        subprocess.run([sys.executable, "-c", STAGE, tmp_path], check=True, timeout=120)
        files.append(set(tmp_path.iterdir()))
    assert files[0] == files[1]
    sizes = families(render_stage_metrics(tmp_path))["batchyard_batch_size"]
    values = {sample.labels.get("le", sample.name): sample.value for sample in sizes.samples}
    assert sizes.type == "histogram"
    assert [values[key] for key in ("2.0", "4.0", "+Inf")] == [0, 2, 2]
    assert (values["batchyard_batch_size_count"], values["batchyard_batch_size_sum"]) == (2, 6)
