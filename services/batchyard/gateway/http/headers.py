"""Reads a request's headers and query string, and writes the headers of a response."""

import math
from collections.abc import Iterable, Sequence
from urllib.parse import parse_qsl

from batchyard.errors import MalformedRequest
from batchyard.gateway.requests import ANONYMOUS, DEFAULT_OPTIONS, Caller, RequestOptions
from batchyard.messages import Priority, Stage, StageTiming

RawHeaders = Iterable[tuple[bytes, bytes]]

MAX_TRUNCATED_POSITIONS = 100
"""The header lists only this many positions, because proxies refuse a response with over 4 KiB of headers."""


def read_caller(headers: RawHeaders) -> Caller:
    """Read the bearer token. Any other scheme of authorization is meant for a proxy, and is ignored."""
    words = []
    for name, value in headers:
        if name == b"authorization":
            words = value.split(None, 1)
    return Caller(words[1]) if len(words) == 2 and words[0].lower() == b"bearer" else ANONYMOUS


def read_options(headers: RawHeaders) -> RequestOptions:
    """Read the `Batchyard-` headers. An unknown one is refused, since its sender expects an effect."""
    options = DEFAULT_OPTIONS
    for name, value in headers:
        if not name.startswith(b"batchyard-"):
            continue
        if name == b"batchyard-priority":
            options = RequestOptions(_priority(value.decode("latin-1")), options.timeout)
        elif name == b"batchyard-timeout":
            options = RequestOptions(options.priority, _timeout(value.decode("latin-1")))
        else:
            raise MalformedRequest(f"the header {name[:80].decode('latin-1')} is not supported")
    return options


def _priority(text: str) -> Priority:
    try:
        return Priority[text.strip().upper()]
    except KeyError:
        raise MalformedRequest(f"Batchyard-Priority must be high, normal or low, not {text[:40]!r}") from None


def _timeout(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise MalformedRequest(f"Batchyard-Timeout must be a number of seconds above zero, not {text[:40]!r}")
    return seconds


def read_query(text: bytes, *known: str) -> dict[str, str]:
    """Parse a query string. A name that is not `known` is refused, since its sender expects an effect."""
    if not text:
        return {}
    try:
        pairs = parse_qsl(text.decode(), keep_blank_values=True, errors="strict")
    except UnicodeError:
        raise MalformedRequest("the query is not UTF-8: é is written %C3%A9") from None
    given = dict(pairs)
    for name, value in pairs:
        if name not in known:
            advice = f"this route takes {' and '.join(known)}" if known else 'put it in "parameters"'
            raise MalformedRequest(f"unknown query parameter {name[:80]!r}: {advice}")
        if value != given[name]:
            raise MalformedRequest(f"the query has {name!r} twice, with different values")
    return given


def standard_headers(
    request_id: str, timings: Sequence[StageTiming], seconds: float, revision: str = ""
) -> list[tuple[bytes, bytes]]:
    """Return the headers that every response has, and the revision's if the request was sent to one."""
    headers = [
        (b"x-request-id", request_id.encode()),
        (b"server-timing", server_timing(timings, seconds).encode()),
    ]
    if revision:
        headers.append((b"batchyard-revision", revision.encode()))
    return headers


def server_timing(timings: Sequence[StageTiming], seconds: float) -> str:
    """Return the `Server-Timing` value: each stage's wait and work, and then the total."""
    entries = []
    for each in timings:
        note = f"{'batch' if each.stage is Stage.INFER else 'group'} of {each.batch_size}"
        if not each.batch_size:
            note = "failed"
        elif each.stage is not Stage.PREPROCESS:
            note += ", shared memory" if each.shared_memory else ", Redis"
        entries += [
            f"{each.stage}-wait;dur={each.wait:.0f}" + (';desc="held up"' if each.backpressured else ""),
            f'{each.stage};dur={each.work:.1f};desc="{note}"',
        ]
    return ", ".join([*entries, f"total;dur={seconds * 1000:.1f}"])


def truncation_header(positions: Sequence[int]) -> dict[str, str]:
    """Return the header that lists the first truncated inputs and counts the rest, as in `0, 3, +250`."""
    if not positions:
        return {}
    more = len(positions) - MAX_TRUNCATED_POSITIONS
    listed = ", ".join(map(str, positions[:MAX_TRUNCATED_POSITIONS]))
    return {"batchyard-truncated": f"{listed}, +{more}" if more > 0 else listed}
