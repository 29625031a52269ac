"""Tests that a running `batchyard serve` adds workers for a backlog, and removes them afterwards."""

import re

from prometheus_client.parser import text_string_to_metric_families

from tests.servers import eventually
from tests.stacks import Gate, probe, save, serving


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
        assert re.findall(r"scaling (\w+) from \d to (\d)", stack.log()) == [
            ("preprocess", n) for n in "2321"
        ]
        assert not re.search("WARNING|ERROR|Traceback", stack.log(), re.IGNORECASE)
