"""The log formats, and what keeps callers' inputs from forging or leaking into the log."""

import json
import subprocess
import sys

import pytest

from batchyard.errors import BrokerUnavailable
from batchyard.telemetry.logs import SuppressAndLogOnce


def test_a_lasting_failure_is_logged_once_and_so_is_its_end(caplog):
    caplog.set_level("INFO")
    log_once = SuppressAndLogOnce("reading")
    for fails in (False, True, True, False, False):
        with log_once:
            if fails:
                raise BrokerUnavailable("Redis is away")
    assert caplog.messages == ["reading: Redis is away", "reading works again"]


def test_a_request_to_stop_is_not_swallowed():
    with pytest.raises(KeyboardInterrupt), SuppressAndLogOnce("reading"):
        raise KeyboardInterrupt


def logged(code, level="info", format="text"):
    """Run the code in a new process, with one line of set-up before it, and return what it logged."""
    imports = "import logging; from batchyard.telemetry import logs"
    start = f"{imports}; logs.configure('role', {level!r}, {format!r})\n"
    return subprocess.run([sys.executable, "-c", start + code], capture_output=True, text=True).stderr


def test_a_message_stays_on_one_line_and_steers_no_terminal():
    text = logged(r"logging.getLogger('library').warning('got %s', 'é\r\nforged\x1b[2J\u2028')")
    assert text.endswith(r" role: got é\r\nforged\x1b[2J\u2028" + "\n")


def test_an_exceptions_text_cannot_forge_a_line_of_the_log_or_of_its_traceback():
    first, *rest = logged(r"""
try:
    try:
        raise ValueError('cause\n12:00:00 role: forged')
    except ValueError as cause:
        raise KeyError(1) from ExceptionGroup('group\nforged', [cause])
except KeyError as error:
    error.add_note('note\nforged')
    logging.error('the model raised', exc_info=error)
try:
    raise RuntimeError('bad\n  File "forged.py", line 1')
except RuntimeError:
    logging.exception('again')
""").splitlines()
    assert first.endswith("role: the model raised")
    assert [line[9:] for line in rest if not line.startswith("  ")] == ["role: again"]
    assert rest[-2:] == [
        '    File "<string>", line 12, in <module>',
        r'  RuntimeError: bad\n  File "forged.py", line 1',
    ]


RAISES = r"""
logs.request_id.set('abc')
try:
    try:
        int('secret')
    except ValueError as cause:
        raise KeyError('sec' + 'ret') from cause
except KeyError:
    logging.exception('raised\nagain', extra=logs.QUOTES_INPUT)
"""


@pytest.mark.parametrize("level", ["info", "debug"])
def test_the_text_of_an_exception_that_may_quote_an_input_is_shown_only_for_debugging(level):
    text = logged(RAISES, level)
    assert r" role [abc]: raised\nagain" in text
    assert text.index("ValueError") < text.index("KeyError")
    assert ("secret" in text) == (level == "debug")


def test_json_is_one_object_a_line_even_for_a_librarys_warning():
    first, second = map(
        json.loads, logged(RAISES + "import warnings; warnings.warn('a')", format="json").splitlines()
    )
    assert first.keys() == {"time", "level", "role", "logger", "message", "request_id", "traceback"}
    assert (first["level"], first["message"], first["request_id"]) == ("error", "raised\nagain", "abc")
    assert "UserWarning: a" in second["message"]
