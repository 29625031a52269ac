"""Tests `batchyard serve` as a process, from start to stop."""

import os
import signal
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.servers import eventually, free_port, has_ended, running_redis
from tests.stacks import BATCHYARD, PROBE, Gate, probe, refusal, resource, save, serving

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def file(tmp_path):
    return save(tmp_path / "models.yaml", probe())


def have_ended(processes):
    return all(map(has_ended, processes))


def startup_error(*arguments, **env):
    command = [BATCHYARD, "serve", "--port", free_port(), *arguments]
    done = subprocess.run(
        list(map(str, command)), env=os.environ | env, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
    return done.stderr.removeprefix("batchyard: ")


def test_the_custom_example_answers_and_says_how_to_call_it():
    with serving(EXAMPLES / "scale", program=BATCHYARD) as stack:
        assert stack.answer("1 2", "scale", parameters={"offset": 1}) == {"sent": "1 2", "y": [4, 7]}
        eventually(lambda: f"curl http://127.0.0.1:{stack.port}/models/scale" in stack.log())
        (gateway,) = stack.children("gateway")
        assert not [each for each in gateway.memory_maps() if "torch" in each.path or "numpy" in each.path]


def test_ctrl_c_answers_open_requests_and_leaves_no_process_or_file(file, tmp_path):
    gate = Gate(tmp_path)
    with serving(file, program=BATCHYARD) as stack, ThreadPoolExecutor() as callers:
        held = callers.submit(stack.answer, {"infer": gate.path, "size": 100_000, "say": "kept"})
        gate.reached()
        processes = stack.children() + stack.workers()
        stack.process.send_signal(signal.SIGINT)
        eventually(lambda: "stopping" in stack.log())
        gate.open()
        assert held.result()["say"] == "kept"
        assert stack.process.wait(60) == 0
        assert len(processes) == 8 and have_ended(processes)
        assert [*stack.shm.iterdir(), *stack.tmp.iterdir()] == []
        assert "Traceback" not in stack.log()


def test_killing_serve_leaves_no_process(file):
    with serving(file, program=BATCHYARD) as stack:
        stack.answer(1)
        processes = stack.children() + stack.workers()
        stack.process.kill()
        eventually(lambda: have_ended(processes))


def test_any_process_that_dies_is_started_again(file):
    with serving(file) as stack:
        stack.answer(1)
        for role in ("preprocess", "infer", "postprocess", "redis.sock"):
            (victim,) = stack.children(role)
            victim.kill()
            eventually(lambda victim=victim: have_ended([victim]))
            assert stack.answer("again")["say"] == "again"


def test_edits_are_followed_and_mistakes_leave_the_rest_serving(file):
    with serving(file) as stack:
        pid = stack.answer({"size": 2})["pid"]
        save(file, probe(sorce=""))
        eventually(lambda: "unknown field 'sorce': did you mean 'source'?" in stack.log())
        assert stack.answer({"size": 2})["sum"] == 1

        more_workers = {"preprocess": {"minReplicas": 2}}
        save(
            file,
            probe(options={"factor": 5}, dedicatedPool=more_workers),
            resource("lost", source="file://gone"),
        )
        eventually(lambda: stack.answer({"size": 2})["sum"] == 5)
        status, code, message = refusal(stack.ask("a", "lost"))
        assert (status, code) == (503, "model_unavailable")
        assert message == f"the model cannot be loaded: file://{file.parent}/gone does not exist"
        eventually(lambda: stack.info("lost")["state"] == "failed")
        assert stack.answer(1)["pid"] == pid
        assert len(stack.children("preprocess")) == 3

        save(file, probe())
        eventually(lambda: len(stack.children()) == 5)
        assert stack.ask("a", "lost").status_code == 404


def test_a_source_that_the_hub_cannot_give_is_a_503_with_the_cause(file, tmp_path):
    no_hub = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_HOME": str(tmp_path)}
    with serving(file, "hf://org/Lost", env=no_hub) as stack:
        status, _, message = refusal(stack.ask("a", "org/Lost"))
        assert (status, "hf://org/Lost" in message) == (503, True)
        eventually(lambda: "lost cannot be loaded: hf://org/Lost" in stack.log())
        assert stack.answer("next")["say"] == "next"


@pytest.mark.parametrize("form", ["redis://user:p%40ss@127.0.0.1:{port}/2", "unix://user:p%40ss@{path}?db=2"])
def test_every_role_uses_a_given_redis_whatever_celerys_own_variables_say(file, form):
    port, other = free_port(), {"CELERY_BROKER_URL": "memory://"}
    users = ["--requirepass", "unused", "--user", "user", "on", ">p@ss", "~*", "&*", "+@all"]
    with (
        tempfile.TemporaryDirectory() as folder,
        running_redis(*users, "--unixsocket", f"{folder}/s", port=port),
    ):
        url = form.format(port=port, path=f"{folder}/s")
        with serving(file, "--redis-url", url, env=other) as stack:
            assert stack.answer("a")["say"] == "a"
            assert len(stack.children()) == 4


def test_fixed_code_is_read_again_and_replaced_code_is_let_go(tmp_path):
    code = (PROBE / "probe.py").read_text()
    (tmp_path / "probe.py").write_text(code.replace("class Scale", "class Scael"))
    file = save(tmp_path / "models.yaml", probe(source="file://."))
    with serving(file) as stack:
        assert "has no class Scale" in refusal(stack.ask(1))[2]
        (tmp_path / "probe.py").write_text(f"{code}\nHELD = open(__file__)\n")
        eventually(lambda: stack.ask(1).status_code == 200)

        def holders():
            return [each for each in stack.workers() if any("probe.py" in f.path for f in each.open_files())]

        assert holders()
        save(file, probe())
        eventually(lambda: not holders())


def test_a_port_in_use_is_named(file):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert startup_error(file, "--port", port).startswith(f"port {port} is in use")


def test_with_no_redis_program_it_says_how_to_get_one(file, tmp_path):
    assert "`apt install redis-server`" in startup_error(file, PATH=str(tmp_path))


def test_other_mistakes_at_the_start_get_one_line(file, tmp_path):
    assert startup_error("nowhere.yaml").startswith("nowhere.yaml does not exist")
    assert startup_error(file, "--redis-url", f"redis://127.0.0.1:{free_port()}").startswith(
        "Redis cannot be used"
    )
    assert startup_error(file, "--redis-url", "localhost").startswith("the Redis URL cannot be used")
    assert "'protocol' is not supported" in startup_error(
        file, "--redis-url", f"redis://127.0.0.1:{free_port()}?protocol=3"
    )
    assert startup_error(file, "--shm-dir", tmp_path / "gone").startswith("cannot make a folder in")
    assert startup_error(file, BATCHYARD_MAX_ITEMS="many").startswith("BATCHYARD_MAX_ITEMS: ")
    assert "did you mean 'source'?" in startup_error(save(file, resource("a", sorce="hf://org/model")))
