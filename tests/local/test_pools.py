"""Tests `ModelPool`s, ConfigMaps and updates through a running `batchyard serve`."""

from concurrent.futures import ThreadPoolExecutor

from tests.local.declared import config_map, secret
from tests.servers import eventually
from tests.stacks import PROBE, Gate, model_pool, probe, refusal, save, serving

ONE = {"size": 2}
"""An input for which the answer's `sum` is the model's factor."""


def pids(stack):
    return {each.pid for each in stack.children()}


def test_models_come_change_and_go_in_a_pool_whose_processes_stay(tmp_path):
    pool, models = save(tmp_path / "pool.yaml", model_pool()), tmp_path / "models.yaml"
    save(models, probe("a", pool="shared"))
    with serving(tmp_path) as stack:
        eventually(lambda: "a is ready" in stack.log())
        assert stack.info("a")["state"] == "cold"
        infer = stack.answer(ONE, "a")["pid"]
        before = pids(stack)

        save(models, probe("a", {"factor": 2}, pool="shared"), probe("b", pool="shared"))
        eventually(lambda: stack.answer(ONE, "a")["sum"] == 2)
        eventually(lambda: "a: the update has taken over" in stack.log())
        assert stack.answer(ONE, "b")["pid"] == infer

        save(models, probe("a", {"load": "raise"}, pool="shared"))
        eventually(lambda: "a cannot be updated, so the old revision serves on: infer" in stack.log())
        assert stack.answer(ONE, "a")["sum"] == 2
        assert stack.ask(ONE, "b").status_code == 404
        assert pids(stack) == before and len(before) == 5

        pool.unlink()
        eventually(lambda: len(stack.children()) == 2)
        status, _, message = refusal(stack.ask(ONE, "a"))
        assert (status, "there is no ModelPool 'shared'" in message) == (503, True)


def test_a_model_moves_to_a_pool_with_no_gap_and_its_own_ends_when_it_is_empty(tmp_path):
    file, gate = save(tmp_path / "models.yaml", probe()), Gate(tmp_path)
    with serving(file) as stack, ThreadPoolExecutor() as callers:
        own = stack.answer(1)["pid"]
        eventually(lambda: "probe is ready" in stack.log())
        save(file, probe(pool="shared", options={"load": gate.path}), model_pool())
        gate.reached()
        assert stack.answer(1)["pid"] == own

        (tmp_path / "last").mkdir()
        last_gate = Gate(tmp_path / "last")
        last = callers.submit(stack.answer, {"preprocess": last_gate.path})
        last_gate.reached()
        gate.open()
        eventually(lambda: "probe: the update has taken over" in stack.log())
        assert stack.answer(1)["pid"] != own
        assert len(stack.children()) == 8

        last_gate.open()
        assert last.result()["pid"] == own
        eventually(lambda: len(stack.children()) == 5)


def test_code_comes_from_a_config_map_and_its_variables_from_a_secret(tmp_path):
    def code(factor):
        text = (PROBE / "probe.py").read_text().replace('context.options.get("factor", 1)', factor)
        return config_map("code", data={"probe.py": text})

    pool = model_pool(envFrom=[{"secretRef": {"name": "keys"}}])
    keys = secret("keys", stringData={"TOKEN": "hunter2"})
    save(tmp_path / "models.yaml", probe(source="configmap://code", pool="shared"), pool, keys)
    with serving(tmp_path) as stack:
        status, _, message = refusal(stack.ask(ONE))
        assert (status, "there is no ConfigMap 'code'" in message) == (503, True)

        file = save(tmp_path / "code.yaml", code('len(os.environ["TOKEN"])'))
        assert eventually(lambda: stack.ask(ONE).json().get("sum")) == len("hunter2")
        save(file, code("3"))
        eventually(lambda: stack.answer(ONE)["sum"] == 3)

        file.unlink()
        eventually(lambda: "the old revision serves on: there is no ConfigMap 'code'" in stack.log())
        assert stack.answer(ONE)["sum"] == 3
        assert "hunter2" not in stack.log()
