"""A deleted model or pool leaves the stages' metrics and their files, and takes nothing else with it."""

import shutil
import subprocess
import sys
from pathlib import Path

from prometheus_client.mmap_dict import MmapedDict

from batchyard.telemetry import metric_files
from batchyard.telemetry.prometheus import render_stage_metrics
from tests.stage.test_metrics import families

START = """
import sys
from pathlib import Path
from batchyard.stage import metrics

metrics.start(sys.argv[2], "infer", Path(sys.argv[1]), is_restart=False)
"""
COUNT = "for name in ('kept', 'deleted'): metrics.of(name).record_batch(3, 1)\n"
RACE = """
import re
from concurrent.futures import ThreadPoolExecutor
from batchyard.telemetry.prometheus import render_stage_metrics

sys.setswitchinterval(1e-5)
kept, scraped = metrics.of("kept"), [0.0]
with ThreadPoolExecutor() as threads:
    counting = [threads.submit(lambda: [kept.record_batch(3, 0) for _ in range(2000)]) for _ in range(3)]
    while not all(each.done() for each in counting):
        metrics._files.shard_of("kept").add("deleted", metrics._BUSY.labels("", "", "deleted")._key, 1)
        metrics.retain({"kept"})
        text = render_stage_metrics(Path(sys.argv[1]))
        scraped += map(float, re.findall(rb"batch_size_count[^ ]+ (.+)", text))
assert scraped == sorted(scraped)
"""


def run(folder, code, pool="pool"):
    subprocess.run([sys.executable, "-c", START + code, folder, pool], check=True, timeout=120)


def batches(folder):
    samples = families(render_stage_metrics(folder))["batchyard_batch_size"].samples
    counts = (each for each in samples if each.name.endswith("_count"))
    return {(each.labels["pool"], each.labels["model"]): each.value for each in counts}


def test_a_model_leaves_the_files_and_the_others_count_on(tmp_path):
    others = "for at in range(50): metrics.of(f'deleted-{at}')\n"
    run(tmp_path, COUNT + others + "metrics.retain({'kept'}); metrics.of('kept').record_batch(3, 0)")
    assert batches(tmp_path) == {("pool", "kept"): 2}
    assert not [file for file in tmp_path.iterdir() if b"deleted" in file.read_bytes()]


def test_a_call_rewrites_a_bounded_number_of_series_and_later_calls_do_the_rest(tmp_path):
    others = "for at in range(50): metrics.of(f'deleted-{at}').record_batch(3, 0)\n"
    retain = "metrics.metric_files.SERIES_PER_RETAIN = 1\nfor _ in range({}): metrics.retain({{'kept'}})"
    run(tmp_path, COUNT + others + retain.format(1))
    assert 35 < len(batches(tmp_path)) < 52
    shutil.copy(tmp_path / "pool-infer-0.lock", tmp_path / "pool-infer-1.lock")
    for file in tmp_path.glob(
        "counter_pool-infer-0.?.db"
    ):  # A second process that has gone counted the same.
        shutil.copy(file, file.with_name(file.name.replace("infer-0", "infer-1")))
    run(tmp_path, retain.format(2 * metric_files.SHARDS))
    assert batches(tmp_path) == {("pool", "kept"): 2}


def test_no_count_is_lost_or_doubled_while_files_are_replaced_and_scraped(tmp_path):
    run(tmp_path, RACE)
    assert batches(tmp_path) == {("pool", "kept"): 3 * 2000}


def test_a_model_that_is_declared_again_starts_from_zero_with_every_bucket(tmp_path):
    run(tmp_path, COUNT + "old = metrics.of('deleted'); metrics.retain({'kept'}); old.record_batch(3, 0)")
    samples = families(render_stage_metrics(tmp_path))["batchyard_batch_size"].samples
    kept, again = (
        [(each.name, each.labels.get("le"), each.value) for each in samples if each.labels["model"] == name]
        for name in ("kept", "deleted")
    )
    assert kept == again


def test_the_files_of_a_process_that_has_gone_are_cleaned_and_a_live_ones_are_not(tmp_path):
    command = [sys.executable, "-c", START + COUNT + "print(flush=True); input()", tmp_path, "pool"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as live:
        live.stdout.readline()
        run(tmp_path, COUNT + "metrics.retain({'kept'})")
        assert batches(tmp_path) == {("pool", "kept"): 2, ("pool", "deleted"): 1}
        run(tmp_path, COUNT)
        live.communicate(b"\n")
    run(tmp_path, "metrics.retain({'kept'})")
    assert batches(tmp_path) == {("pool", "kept"): 3}


def test_a_pools_files_go_without_those_of_a_pool_with_a_similar_name(tmp_path):
    run(tmp_path, COUNT, "a-infer-0")
    others = set(tmp_path.iterdir())
    run(tmp_path, COUNT, "a")
    metric_files.remove_stage(tmp_path, "a", "infer")
    assert set(tmp_path.iterdir()) == others


def test_a_scrape_succeeds_while_a_pools_files_are_deleted_one_by_one(tmp_path, monkeypatch):
    run(tmp_path, COUNT)
    run(tmp_path, COUNT, "gone")
    read = MmapedDict.read_all_values_from_file

    def delete_and_read(file):
        if Path(file).name.startswith("counter_gone-"):
            Path(file).unlink()
        return read(file)

    monkeypatch.setattr(MmapedDict, "read_all_values_from_file", delete_and_read)
    assert batches(tmp_path) == {("pool", "kept"): 1, ("pool", "deleted"): 1}
