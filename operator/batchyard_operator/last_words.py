"""Finds why a container ended in the end of its log, which the kubelet keeps. Pure."""

import re
from contextlib import suppress

import msgspec

_CUT_RECORD = re.compile(r'\\n((?:[^"\\]|\\[^n])*")\}$')
"""The kubelet keeps 2 KiB, so a record with a traceback may lack its start. This is its last line."""


class _Record(msgspec.Struct):
    """Of a log in JSON."""

    message: str
    traceback: str = ""


def of(log: str) -> str:
    """Its last line. Of a record in JSON, that is the message, and the exception if it has one."""
    line = log.strip().rpartition("\n")[2]
    with suppress(ValueError, RecursionError):
        if not line.startswith('{"') and (cut := _CUT_RECORD.search(line)):
            return msgspec.json.decode(f'"{cut[1]}', type=str)
        record = msgspec.json.decode(line, type=_Record)
        exception = record.traceback.rpartition("\n")[2]
        return record.message if exception in record.message else f"{record.message}: {exception}"
    return line
