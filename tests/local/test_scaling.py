"""Tests that a running `batchyard serve` adds workers for a backlog, and removes them afterwards."""

import re
from dataclasses import replace
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

from batchyard.local import process_specs, processes
from batchyard.messages import Stage
from batchyard.settings import Settings
from tests.local.declared import plan
from tests.servers import eventually
from tests.stacks import PROBE, Gate, model_pool, probe, save, serving

LARGE_BYTES = 400 * 2**20
LARGE_PROCESSOR = f"""
import sys
from probe import Steps

class Large(Steps):
    def __init__(self, context):
        self.table = b"x" * ({LARGE_BYTES} if "postprocess" in sys.argv else 0)
"""


def items_worked_on(stack, stage):
    families = text_string_to_metric_families(stack.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    counts = (each for each in samples if each.name == "batchyard_stage_work_seconds_count")
    return sum(each.value for each in counts if each.labels["stage"] == stage)


def test_workers_come_with_a_backlog_and_finish_their_items_before_they_go(tmp_path, callers):
    gates = [Gate(tmp_path / name) for name in "abc" if not (tmp_path / name).mkdir()]
    pool = {"idleSeconds": 0, "preprocess": {"targetRequests": 1}}
    file = save(tmp_path / "models.yaml", probe(dedicatedPool=pool))
    # Without replay, an item that a worker dropped would fail.
    with serving(file, cores=6, env={"BATCHYARD_REPLAY": "false"}) as stack:
        stack.wait_until_loaded("probe")
        held = []
        for gate in gates:  # Each item blocks a worker, so only a new worker can reach the next gate.
            held.append(callers.submit(stack.answer, {"preprocess": gate.path, "say": gate.path}))
            eventually(lambda: len(stack.children("preprocess")) == len(held))
            assert stack.info()["state"] == "loaded"
            gate.reached()
        assert len(stack.children()) == 7

        # The backlog falls to two items, so the newest worker is told to stop while it holds one of them.
        gates[0].open()
        eventually(lambda: "preprocess from 3 to 2" in stack.log())
        assert stack.answer("meanwhile")["say"] == "meanwhile"
        gates[1].open()
        eventually(lambda: "preprocess from 2 to 1" in stack.log())
        eventually(lambda: len(stack.children("preprocess")) == 2)
        gates[2].open()
        assert [each.result()["say"] for each in held] == [gate.path for gate in gates]
        eventually(lambda: len(stack.children()) == 5)

        assert items_worked_on(stack, "preprocess") == 4
        assert not re.search("WARNING|ERROR|Traceback", stack.log(), re.IGNORECASE)


def test_a_flood_gains_the_workers_that_fit_in_memory_and_every_answer_is_right(tmp_path, callers):
    gate = Gate(tmp_path)
    (tmp_path / "large.py").write_text(LARGE_PROCESSOR)
    (tmp_path / "probe.py").write_text((PROBE / "probe.py").read_text())
    custom = {"model": "probe:Scale", "processor": "large:Large"}
    pool = {"idleSeconds": 0, "postprocess": {"targetRequests": 1}}
    model = probe(source=f"file://{tmp_path}", custom=custom, dedicatedPool=pool)
    # A stage may take an eighth of the memory, which holds two or three workers. The cores allow five.
    machine = {"cores": 10, "memory": 8 * 4 * LARGE_BYTES}
    with serving(save(tmp_path / "m.yaml", model), env={"BATCHYARD_REPLAY": "false"}, **machine) as stack:
        stack.wait_until_loaded("probe")
        inputs = [{"postprocess": gate.path, "say": number, "size": 10_000} for number in range(200)]
        flood = [callers.submit(stack.answer, each) for each in inputs]
        eventually(lambda: len(stack.workers("postprocess")) > 1)
        gate.open()
        assert [each.result()["say"] for each in flood] == list(range(200))
        eventually(lambda: len(stack.children()) == 5)
        assert max(re.findall(r"scaling postprocess from \d to (\d)", stack.log())) in ("2", "3")
        assert not re.search("WARNING|ERROR|Traceback", stack.log(), re.IGNORECASE)


def test_a_removed_worker_is_killed_only_once_serve_itself_stops(tmp_path, monkeypatch):
    now = 0
    monkeypatch.setattr(processes, "time", SimpleNamespace(monotonic=lambda: now))
    specs = process_specs.stages(
        plan(model_pool()).pools, Settings(), tmp_path, {("shared", Stage.PREPROCESS): 2}
    )
    started = tmp_path / "started"
    script = f"trap '' TERM; touch {started}; exec sleep 600"
    children = processes.ProcessSet()
    try:
        children.reconcile({"worker": replace(specs["shared-preprocess-1"], command=["sh", "-c", script])})
        eventually(started.exists)
        children.reconcile({})
        now += 3600
        assert not children.stop_all_but({}, max_grace=10)
        now += 10
        assert children.stop_all_but({}, max_grace=10)
    finally:
        children.stop_all_but({}, max_grace=0)
