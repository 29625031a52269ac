"""How the tools write. What a server, a model or a file's name says is shown, and never obeyed."""

import sys

import msgspec
from rich.console import Console
from rich.table import Column, Table

from batchyard.telemetry.logs import CONTROL_CHARACTERS


def console(*, stderr: bool = False) -> Console:
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with 1, which means that an input failed


def inert(text: str, keep: str = "") -> str:
    return CONTROL_CHARACTERS.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def json_line(value: object) -> str:
    """JSON lets some controls stand in a string as they are. Their escapes mean the same."""
    text = msgspec.json.format(msgspec.json.encode(value), indent=-1).decode()
    return CONTROL_CHARACTERS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def say(text: str) -> None:
    print(f"batchyard: {inert(text)}", file=sys.stderr)


def table(*columns: Column, gap: int = 2) -> Table:
    return Table(*columns, box=None, padding=(0, gap, 0, 0), pad_edge=False, header_style="bold")


def figures(*headers: str) -> list[Column]:
    return [Column(header, justify="right", no_wrap=True) for header in headers]


def duration(ms: float | None) -> str:
    if ms is None:
        return "-"
    if ms >= 999.5:
        return f"{amount(ms / 1000)}s"
    return f"{amount(ms)}ms"


def amount(number: float | None) -> str:
    """In at most four characters, up to a million."""
    if number is None:
        return "-"
    if number >= 9999.5:
        return f"{number / 1000:.0f}k"
    return f"{number:.0f}" if number >= 9.95 else f"{number:.1f}".removesuffix(".0")
