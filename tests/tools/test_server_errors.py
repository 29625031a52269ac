"""Tests the tools against servers that are absent, failing, or not Batchyard at all."""

import json
import os
import socket
import subprocess
import sys

import pytest

from batchyard.tools import runner
from tests.servers import free_port
from tests.tools.fake_server import MODEL_SUMMARY
from tests.tools.overviews import model, overview

COMMANDS = [["status"], ["predict", "m", "x"], ["bench", "m", "x"]]
BRIEFLY = ["--callers", "1", "--seconds", "0.5"]
MARKUP_AND_CONTROLS = "[red]a[/x] :smile: \x1b[2J\x9b\u202e"


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "batchyard", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    heavy = {
        "aiohttp",
        "asyncio",
        "fastapi",
        "httpx2",
        "numpy",
        "opentelemetry",
        "pydantic",
        "redis",
        "torch",
    }
    assert "typer" in imported and "predict" in done.stdout
    assert not imported & {*heavy, "batchyard.tools", "batchyard.settings"}


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_where_nothing_listens_the_way_to_start_is_given(batchyard, command):
    code, out, stderr = batchyard(*command, "--url", f"127.0.0.1:{free_port()}")
    assert (code, out, "nothing listens" in stderr, "batchyard serve" in stderr) == (3, "", True, True)


@pytest.mark.parametrize(
    "reply",
    [(200, b"<html>", {}), (200, {"pools": 1}, {}), (404, b"no", {}), (302, b"", {"Location": "/in"}), None],
)
def test_another_kind_of_server_is_told_apart(batchyard, server, reply):
    server.replies["GET /status"] = [reply]
    code, _, stderr = batchyard("status")
    assert (code, "does not answer as a Batchyard" in stderr, set(server.seen)) == (3, True, {"GET /status"})


@pytest.mark.parametrize(
    "mistake",
    [
        ["--key", "s3cret\nother"],
        ["--url", "http://me:s3cret@127.0.0.1"],
        ["--url", "ftp://127.0.0.1"],
        ["--url", "http://127.0.0.1:s3cret"],
        ["--callers", "1,x"],
        ["--parameters", "[]"],
    ],
)
def test_a_mistaken_option_is_named_and_no_secret_is_quoted(batchyard, server, mistake):
    code, _, stderr = batchyard("bench", "m", "x", *mistake)
    assert (code, mistake[0][2:] in stderr, "s3cret" in stderr, server.seen) == (2, True, False, [])


def test_what_a_server_says_is_shown_and_not_obeyed(batchyard, server):
    server.replies["GET /status"] = [(200, overview(model("[bold]m", "failed", MARKUP_AND_CONTROLS)), {})]
    refusal = (422, {"error": MARKUP_AND_CONTROLS, "code": MARKUP_AND_CONTROLS}, {})
    server.replies["POST /models/m"] = [
        (200, MARKUP_AND_CONTROLS, {}),
        (200, MARKUP_AND_CONTROLS, {}),
        refusal,
    ]
    runs = [["status"], ["status", "--json"], ["predict", "m", "x", "--stream"], *[["predict", "m", "x"]] * 2]
    printed = ["".join(batchyard(*each)[1:]) for each in runs]
    for text in printed:
        assert "[red]a[/x] :smile: " in text and not set(text) & set("\x1b\x9b\u202e")
    assert "[bold]m" in printed[0] and json.loads(printed[3]) == MARKUP_AND_CONTROLS


def test_completion_offers_only_plain_names_and_is_silent_about_faults(server, capsys, monkeypatch):
    monkeypatch.setattr(runner, "COMPLETION_SECONDS", 60)
    server.replies["GET /models"] = [
        (200, {"models": [MODEL_SUMMARY, MODEL_SUMMARY | {"name": "$(x) *"}]}, {})
    ]
    assert runner.model_names(server.url, None) == ["m"]
    monkeypatch.setattr(runner, "COMPLETION_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        for url in (f"127.0.0.1:{mute.getsockname()[1]}", f"127.0.0.1:{free_port()}", "http://"):
            assert runner.model_names(url, None) == []
    assert capsys.readouterr() == ("", "")


def test_a_429_is_waited_out_for_as_long_as_it_asks(batchyard, server, monkeypatch):
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr("batchyard.tools.predict.asyncio.sleep", sleep)
    server.replies["POST /models/m"][:0] = [(429, b"", {"Retry-After": "7"}), (429, b"", {})]
    code, out, stderr = batchyard("predict", "m", "x")
    assert (code, out, stderr.count("waiting"), waits) == (0, "1\n", 1, [7, 1])


def test_a_dropped_request_is_sent_once_more_and_a_revoked_key_ends_the_run(batchyard, server):
    server.replies["POST /models/m"] = [None, (200, 1, {}), None, None, (401, b"", {})]
    code, out, _ = batchyard("predict", "m", *"abcd", "--concurrency", 1)
    first, second = map(json.loads, out.splitlines())
    assert (code, first, second["code"]) == (4, 1, "connection_lost")


def test_at_low_priority_a_missed_deadline_is_waited_out(batchyard, server):
    late = (504, {"error": "it waited", "code": "deadline_exceeded"}, {})
    server.replies["POST /models/m"][:0] = [late, late]
    assert batchyard("predict", "m", "x")[0] == 1
    assert batchyard("predict", "m", "x", "--priority", "low")[:2] == (0, "1\n")


def test_an_outage_fails_no_row_of_an_output_file(batchyard, server, tmp_path):
    server.replies["GET /v2/models/m"] = [(200, {"inputs": []}, {})]
    outage = (503, {"error": "no Redis", "code": "broker_unavailable"}, {})
    server.replies["POST /models/m"] = [(200, 1, {}), outage, (200, 2, {})]
    output = tmp_path / "out.jsonl"
    command = ["predict", "m", "x", "y", "--concurrency", 1, "--output", output, "--resume"]
    code, _, stderr = batchyard(*command)
    assert (code, "input 2: no Redis" in stderr, batchyard(*command)[0]) == (1, True, 0)
    assert [json.loads(line)["answer"] for line in output.read_text().splitlines()] == [1, 2]


def test_a_stream_that_is_cut_is_a_failure_and_is_not_repeated(batchyard, server):
    server.replies["POST /models/m"] = [(200, b'data: "a"\n\n', {"Content-Type": "text/event-stream"})]
    code, out, _ = batchyard("predict", "m", "x", "--stream")
    text, fault = out.splitlines()
    assert (code, text, json.loads(fault)["code"]) == (1, "a", "connection_lost")


def test_an_input_that_was_cut_gets_a_warning(batchyard, server):
    server.replies["POST /models/m"] = [(200, 1, {"Batchyard-Truncated": "0"})]
    assert batchyard("predict", "m", "x") == (
        0,
        "1\n",
        "batchyard: input 1: it was cut to the model's limit\n",
    )


def test_bench_waits_out_a_cold_start_and_the_building_of_an_engine(batchyard, server):
    server.replies["POST /models/m"][:0] = [(504, {"error": "loading", "code": "deadline_exceeded"}, {})]
    server.replies["GET /models/m"][:0] = [(200, MODEL_SUMMARY | {"optimizing": True}, {})] * 3
    _, out, stderr = batchyard("bench", "m", "x", *BRIEFLY, "--json")
    found = json.loads(out)
    assert ("faster engine" in stderr, found["setup"]["optimizing"], found["levels"][0]["failed"]) == (
        True,
        False,
        0,
    )


@pytest.mark.parametrize("command", [["predict"], ["bench", *BRIEFLY]], ids=lambda command: command[0])
def test_a_file_of_rows_waits_for_a_model_that_loads_for_longer_than_its_deadline(
    batchyard, server, tmp_path, command
):
    late = (504, {"error": "the load carries on", "code": "deadline_exceeded"}, {})
    server.replies["GET /v2/models/m"] = [late, late, (200, {"inputs": []}, {})]
    (rows := tmp_path / "rows.jsonl").write_text("1\n")
    assert batchyard(*command, "m", rows)[0] == 0


def test_bench_says_so_if_the_engine_was_not_built_in_time(batchyard, server):
    server.replies["GET /models/m"] = [(200, MODEL_SUMMARY | {"optimizing": True}, {})]
    _, out, _ = batchyard("bench", "m", "x", *BRIEFLY, "--wait", 2)
    assert "A faster engine was being built" in out


def test_the_output_is_utf_8_in_any_locale_and_standard_input_may_be_closed(server):
    server.replies["POST /models/m"] = [(200, "é", {})]
    command = ["sh", "-c", '"$0" -m batchyard predict m x <&-', sys.executable]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert (done.returncode, done.stdout.decode()) == (0, '"é"\n')
