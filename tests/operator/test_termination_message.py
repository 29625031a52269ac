"""Tests what a status quotes from the end of a failed container's log, using the real log formatter."""

import subprocess
import sys

import pytest

from batchyard_operator.kube.pods import termination_message

KEPT_BYTES = 2048
"""How much of the log the kubelet keeps."""

PROGRAM = """
import logging
from batchyard.telemetry import logs
logs.configure("infer", "info", "json")
log = logging.getLogger("batchyard")
log.error('there is no "café"')
try:
    raise ValueError('no "café"')
except ValueError as error:
    log.exception("the model failed")
    log.exception("loading: ValueError: %s", error)
    log.exception("long " * 1000)
"""


def test_a_record_in_json_is_quoted_by_its_message_and_its_exception():
    lines = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True
    ).stderr.splitlines()
    assert [termination_message(f"earlier\n{line}\n"[-KEPT_BYTES:]) for line in lines] == [
        'there is no "café"',
        'the model failed: ValueError: no "café"',
        'loading: ValueError: no "café"',
        'ValueError: no "café"',
    ]


@pytest.mark.parametrize(
    "line",
    ["", "batchyard: BATCHYARD_THREADS: no number", "7", '{"a": 1}', '{"message": 1}', '{"a":' + "[" * 4000],
    ids=["empty", "plain", "number", "no message", "no text", "deep"],
)
def test_any_other_line_is_quoted_as_it_is(line):
    assert termination_message(f"{line}\n") == line
