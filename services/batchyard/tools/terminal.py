"""Formats text for the terminal.

Text from a server, a model or a file name is untrusted, so its markup and control characters are shown
literally instead of being interpreted.
"""

import sys

import msgspec
from rich.console import Console
from rich.table import Column, Table

from batchyard.telemetry.logs import CONTROL_CHARACTERS


def make_console(*, stderr: bool = False) -> Console:
    return _PipeAwareConsole(stderr=stderr, markup=False, emoji=False, highlight=False)


class _PipeAwareConsole(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with status 1, which here means that an input failed.


def escape_controls(text: str, keep: str = "") -> str:
    """Replace control characters, except those in `keep`, by visible escapes."""
    return CONTROL_CHARACTERS.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def json_line(value: object) -> str:
    """Encode a value as one line of JSON, and escape even the control characters that JSON allows."""
    text = msgspec.json.format(msgspec.json.encode(value), indent=-1).decode()
    return CONTROL_CHARACTERS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def print_notice(text: str) -> None:
    """Print a message on standard error."""
    print(f"batchyard: {escape_controls(text)}", file=sys.stderr)


def plain_table(*columns: Column, gap: int = 2) -> Table:
    return Table(*columns, box=None, padding=(0, gap, 0, 0), pad_edge=False, header_style="bold")


def number_columns(*headers: str) -> list[Column]:
    return [Column(header, justify="right", no_wrap=True) for header in headers]


def format_duration(ms: float | None) -> str:
    if ms is None:
        return "-"
    if ms >= 999.5:
        return f"{format_number(ms / 1000)}s"
    return f"{format_number(ms)}ms"


def format_number(number: float | None) -> str:
    """Format a number in at most four characters, if it is below a million."""
    if number is None:
        return "-"
    if number >= 9999.5:
        return f"{number / 1000:.0f}k"
    return f"{number:.0f}" if number >= 9.95 else f"{number:.1f}".removesuffix(".0")
