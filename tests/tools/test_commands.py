"""Tests the tools against a real `batchyard serve`."""

import hashlib
import json
import os
import pty
import re
import select
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from batchyard.tools.bench_stats import read_timing
from batchyard.tools.predict import READ_AHEAD
from tests.authoring.declared import counter
from tests.servers import eventually
from tests.stacks import BATCHYARD, model_pool, probe, save, serving
from tests.tools.overviews import STAGES

KEY = "the-s3cret"
BRIEFLY = ["--callers", "2", "--seconds", "0.2"]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    loaded = [probe(name, pool="shared", pinned=True) for name in ("probe", "held", *STAGES)]
    others = [
        probe("narrow", pool="shared", maxQueued=2, aliases=["org/narrow"]),
        probe("broken", {"load": "raise"}, pool="shared", pinned=True),
        counter(),
    ]
    file = save(tmp_path_factory.mktemp("tools") / "models.yaml", model_pool(), *loaded, *others)
    with serving(file, env={"BATCHYARD_API_KEYS": KEY}, preload_torch=True) as stack:
        stack.headers["Authorization"] = f"Bearer {KEY}"
        stack.wait_until_loaded("probe", "held", *STAGES)
        yield stack


@pytest.fixture(autouse=True)
def _address(stack, monkeypatch, _plain_environment):
    monkeypatch.setenv("BATCHYARD_URL", str(stack.base_url))
    monkeypatch.setenv("BATCHYARD_API_KEY", KEY)


def lines(text):
    return list(map(json.loads, text.splitlines()))


def write_lines(path, values):
    path.write_text("".join(f"{json.dumps(value)}\n" for value in values))
    return path


def row(table, name):
    return next(line for line in table.splitlines() if line.startswith(f"{name} "))


@contextmanager
def started(*arguments, **streams):
    """Start a command. SIGINT is reset, because tests run as a background job would pass on that it is
    ignored.
    """
    command = ["env", "--default-signal=INT", BATCHYARD, *map(str, arguments)]
    with subprocess.Popen(command, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def terminal():
    """Open a pseudo-terminal. Yield the end for a process, and a function that returns its output so far."""
    ours, theirs = pty.openpty()
    shown = bytearray()

    def text():
        while select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 2**16))
        return shown.decode(errors="replace")

    try:
        yield theirs, text
    finally:
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize("stage", STAGES)
def test_the_header_bench_and_status_each_point_to_a_delay(batchyard, stack, stage):
    """Each case uses a model named after its stage, so that the cases' figures stay apart."""
    timing = read_timing(stack.ask({stage: 0.5}, stage).headers["Server-Timing"])
    assert max(STAGES, key=timing.get) == stage and timing[stage] >= 500

    code, out, _ = batchyard(
        "bench", stage, json.dumps({stage: 0.1}), "--callers", 6, "--seconds", 2, "--json"
    )
    advice = json.loads(out)["advice"]
    assert (code, advice["bottleneck"]) == (0, stage)
    assert f"`{stage}.minReplicas` in the ModelPool shared" in advice["steps"][-1]

    (pool,) = json.loads(batchyard("status", stage, "--json")[1])["pools"]
    assert [(each["name"], each["traffic"]["slowest"]) for each in pool["models"]] == [(stage, stage)]
    assert row(batchyard("status")[1], stage).split()[-2] == stage
    assert re.findall(r"^(\w+) .* slowest *$", batchyard("status", stage)[1], re.MULTILINE) == [stage]


def test_status_shows_where_items_stand_and_why_a_load_failed(batchyard, stack, gate, callers):
    asked = callers.submit(stack.answer, {"infer": gate.path}, "held")
    gate.reached()
    behind = callers.submit(stack.answer, "behind", "held")
    eventually(lambda: row(batchyard("status")[1], "held").split()[-3:] == ["1", "in", "infer"])
    idle = ["1/1", "0", "0"]
    eventually(lambda: row(batchyard("status")[1], "shared").split()[1:] == [*idle, "1/1", "1", "1", *idle])
    gate.open()
    assert (asked.result()["say"], behind.result()["say"]) == (None, "behind")
    eventually(lambda: "broken: RuntimeError: load broke" in batchyard("status")[1])


def test_on_a_terminal_status_is_live_until_ctrl_c(stack):
    with terminal() as (screen, text), started("status", "count", stdout=screen, stderr=screen) as process:
        eventually(lambda: "slowest stage" in text())
        stack.answer("a", "count")
        eventually(lambda: re.search(r"\dms", text()))
        process.send_signal(signal.SIGINT)
        eventually(lambda: text() and process.poll() is not None)
        assert (process.returncode, "Traceback" in text()) == (130, False)
        assert "\x1b[?25h" in text() and "\x1b[?1049l" in text(), "the cursor and the screen are given back"


def test_results_keep_their_order_and_a_bad_input_its_place(batchyard, tmp_path):
    values = [{"say": n, "postprocess": 0.02 * (n % 7 == 0)} for n in range(60)]
    values[20]["infer"] = "raise"
    file = write_lines(tmp_path / "inputs.jsonl", values)
    file.write_text(file.read_text() + "{oops\n61")
    code, out, stderr = batchyard("predict", "probe", file, "--concurrency", 8)
    expected = [*range(20), "model_error", *range(21, 60), "unreadable_input", 61]
    assert (code, [each.get("code") or each["say"] for each in lines(out)]) == (1, expected)
    assert (
        f"{file}:21: RuntimeError" in stderr
        and f"{file}:61: not valid JSON" in stderr
        and "2 of 62" in stderr
    )


@pytest.mark.parametrize("parameters", [{}, {"top_k": 1}])
def test_a_folder_goes_as_its_files_bytes(batchyard, tmp_path, parameters):
    files = {tmp_path / "a.wav": b'{"inputs": 1}', tmp_path / "b.jpg": bytes(range(256)) * 999}
    for file, content in files.items():
        file.write_bytes(content)
    code, out, _ = batchyard("predict", "probe", tmp_path, "--json", "--parameters", json.dumps(parameters))
    found = {
        Path(each["input"]): (each["answer"]["say"], each["answer"]["parameters"]) for each in lines(out)
    }
    assert code == 0
    assert found == {
        file: (hashlib.sha256(content).hexdigest(), parameters) for file, content in files.items()
    }


@pytest.mark.parametrize(
    ("piped", "part"),
    [
        (b"two\nlines\n", rb'"say":"two\nlines"'),
        (b"\xff\xd8\xff", hashlib.sha256(b"\xff\xd8\xff").hexdigest().encode()),
        (b'"a"\n"b"\n', b"--read-as jsonl"),
    ],
)
def test_standard_input_is_text_or_bytes_and_lines_are_not_guessed(piped, part):
    assert part in subprocess.run([BATCHYARD, "predict", "probe"], input=piped, capture_output=True).stdout


def test_a_pipe_is_answered_as_it_comes_and_ctrl_c_ends_the_wait():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with started("predict", "probe", "-", "--read-as", "lines", bufsize=0, **pipes) as process:
        process.stdin.write(b"first\n")
        assert json.loads(process.stdout.readline())["say"] == "first"
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, b"")


def test_a_closed_pipe_ends_it_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    for command in (["predict", "probe", "x"], ["status"]):
        done = subprocess.run([BATCHYARD, *command], stdout=writing, stderr=subprocess.PIPE)
        assert (done.returncode, done.stderr) == (141, b"")
    os.close(writing)


def test_the_bar_goes_to_the_terminal_and_the_output_is_no_input(tmp_path):
    write_lines(tmp_path / "inputs.jsonl", range(9))
    with (
        terminal() as (screen, text),
        (tmp_path / "results.jsonl").open("w") as out,
        started("predict", "probe", tmp_path, stdout=out, stderr=screen) as process,
    ):
        eventually(lambda: "9/9" in text() and process.poll() is not None)
    assert [each["say"] for each in lines(Path(out.name).read_text())] == list(range(9))


def test_only_so_many_inputs_are_sent_and_read_ahead(stack, gate, tmp_path):
    """Files beyond the read-ahead are deleted while the first input waits, so they must fail as unread."""
    (folder := tmp_path / "inputs").mkdir()
    files = [write_lines(folder / f"{n:02}.json", [{"preprocess": gate.path}]) for n in range(20)]
    with started("predict", "probe", folder, "--concurrency", 2, stdout=subprocess.PIPE) as process:
        gate.reached()
        assert stack.info()["queued"] <= 1
        for file in files[2 * READ_AHEAD :]:
            file.unlink()
        gate.open()
        codes = [each.get("code") for each in lines(process.stdout.read())]
    assert codes == [None] * 2 * READ_AHEAD + ["unreadable_input"] * (20 - 2 * READ_AHEAD)


def test_a_full_queue_loses_nothing(batchyard):
    values = [json.dumps({"say": n, "infer": 0.1}) for n in range(4)]
    code, out, _ = batchyard("predict", "org/narrow", *values)
    assert (code, [each["say"] for each in lines(out)]) == (0, [0, 1, 2, 3])


def test_streams_come_in_order_and_one_that_breaks_says_so(batchyard):
    assert batchyard("predict", "count", "a", "b", "--stream")[:2] == (0, "a0 a1 a2 \nb0 b1 b2 \n")
    code, out, _ = batchyard("predict", "count", '{"name": "c", "at": {"2": "raise"}}', "--stream", "--json")
    *chunks, last = lines(out)
    assert (code, last["code"]) == (1, "model_error")
    assert [each["chunk"]["text_output"] for each in chunks] == ["c0 ", "c1 "]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["status", "--key", "wrong-s3cret"], 4, "the key is not one for this server: check --key"),
        (["predict", "probe", "x", "--key", ""], 4, "needs a key: give one with --key or BATCHYARD_API_KEY"),
        (["status", "prob"], 2, "did you mean 'probe'?"),
        (["predict", "probe", os.devnull, "--read-as", "jsonl"], 2, "there was no input"),
        (["predict", "broken", "x", "y"], 1, "cannot be loaded: RuntimeError: load broke"),
        (["bench", "probe", '{"preprocess": "refuse"}'], 1, "input 1: preprocess cannot take this"),
    ],
)
def test_a_refusal_has_its_cause_and_its_exit_code(batchyard, arguments, code, message):
    found, out, stderr = batchyard(*arguments)
    assert (found, out, message in stderr, "s3cret" in stderr) == (code, "", True, False), stderr


def test_bench_draws_its_figures_and_fails_if_requests_did(batchyard):
    code, out, stderr = batchyard(
        "bench", "probe", "x", '{"infer": "refuse"}', "--callers", 2, "--seconds", 1
    )
    assert (code, "The first was input 2: infer cannot take this" in stderr) == (1, True)
    assert out.split()[:2] == ["callers", "req/s"] and "wait + work" in out and "\n1. " in out


def test_bench_ends_though_the_model_does_not_answer(batchyard, gate):
    held = json.dumps({"preprocess": gate.path})
    code, out, stderr = batchyard("bench", "probe", "x", held, held, *BRIEFLY, "--json")
    assert (code, "raise --seconds" in stderr, json.loads(out)["levels"][0]["unanswered"]) == (1, True, 2)
    code, _, stderr = batchyard("bench", "probe", held, "--wait", 1)
    assert (code, "raise --wait" in stderr) == (1, True)


def test_a_shell_completes_the_names_of_models():
    asked = {"_BATCHYARD_COMPLETE": "complete_bash", "COMP_WORDS": "batchyard bench pr", "COMP_CWORD": "2"}

    def offered():
        return subprocess.run(
            [BATCHYARD], env=os.environ | asked, capture_output=True, text=True
        ).stdout.split()

    # Completion gives up on a slow server, so try again.
    assert sorted(eventually(offered)) == ["preprocess", "probe"]
