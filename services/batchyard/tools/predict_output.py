"""Prints the output of `batchyard predict`: results on standard output or in a file, the rest on stderr."""

import sys
from collections.abc import Sequence
from typing import Self

import msgspec
from rich import progress

from batchyard.tools import predict_records as records
from batchyard.tools.inputs import InputReader
from batchyard.tools.predict_file import ResultFile
from batchyard.tools.predict_requests import InputResult, PendingInput
from batchyard.tools.terminal import escape_controls, json_line, make_console, print_notice


class ResultPrinter:
    """A context manager that prints results, counts failures, and shows a progress bar on a terminal."""

    def __init__(
        self,
        inputs: InputReader,
        revision: str | None,
        file: ResultFile | None,
        *,
        as_json: bool,
        stream: bool,
    ) -> None:
        self._revision, self._file, self._as_json, self._stream = revision, file, as_json, stream
        self._columns: set[str] | None = None
        self._is_terminal = sys.stdout.isatty()
        self._shows_names = self._is_terminal and not inputs.is_single
        self._notices: set[str] = set()
        self._line_is_open = False
        self.failures = self.ended = self._empty = 0
        screen = make_console(stderr=True)
        # A stream's unfinished line cannot share a terminal with the progress bar.
        self._has_bar = screen.is_interactive and not (inputs.is_single or (stream and self._is_terminal))
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("left"),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", style="red"),
            console=screen,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=inputs.count() if self._has_bar else None)

    def __enter__(self) -> Self:
        if self._has_bar:
            self._bar.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._has_bar:
            self._bar.stop()
        if error:
            self._close_line()
            return
        if self._empty:
            print_notice(f"{self._empty} of {self.ended} inputs were empty, and have no answer")
        if self.failures and self.ended > 1:
            print_notice(f"{self.failures} of {self.ended} inputs failed")

    def chunk(self, name: str, chunk: InputResult) -> None:
        """Print one chunk of a stream."""
        self._warn(name, chunk)
        if self._as_json:
            self._write(json_line({"input": escape_controls(name), "chunk": chunk.answer}))
        elif chunk.answer and (text := _text_of(chunk.answer)) is not None:
            print(self._label(name) + escape_controls(text, keep="\n\t"), end="", flush=True)
            self._line_is_open = True
        else:
            label = self._label(name)
            self._close_line()
            self._write(label + json_line(chunk.answer))

    def finish(self, inputs: Sequence[PendingInput]) -> None:
        """Write the results of one request's inputs, and report their failures."""
        self._close_line()
        if self._file:
            self._file.write(inputs)
        for each in inputs:
            name, result = each.named.name, each.result
            self._warn(name, result)
            if not self._file and (line := self._line(each)):
                self._write(line)
            if result.failure:
                print_notice(f"{name}: {result.failure}")
            self._empty += not (each.request or result.failure)
            self.count(has_failed=bool(result.failure))

    def count(self, *, has_failed: bool) -> None:
        """Count an input as finished. The reading thread counts those of an earlier run, before any other."""
        self.ended += 1
        self.failures += has_failed
        if self._has_bar:
            description = f"{self.failures} failed" if self.failures else ""
            self._bar.update(self._task, advance=1, description=description)

    def note_once(self, text: str) -> None:
        if text not in self._notices:
            self._notices.add(text)
            print_notice(text)

    def _line(self, pending: PendingInput) -> str | None:
        """Return an input's line, or None if its chunks, or its failure on a terminal, take that place."""
        name, cells, result = pending.named.name, pending.named.cells, pending.result
        if result.failure and self._is_terminal and not self._as_json:
            return None
        if self._stream and pending.request and not result.failure:
            return None
        fields = records.result_fields(result)
        if cells is None and not self._as_json:
            return json_line(fields) if result.failure else self._label(name) + json_line(result.answer)
        if self._columns is None and cells:
            self._columns = set(cells)  # A field keeps its name even in a row that lacks the same column.
        taken = {*(self._columns or ()), *(cells or ())}
        origin = {records.free_name("input", taken): escape_controls(name)} if self._as_json else {}
        results = {records.free_name(key, taken): value for key, value in fields.items()}
        for key in fields.keys() & (taken - (self._columns or taken)):
            self.note_once(
                f"a later row has its own {key!r}, so its result is in {records.free_name(key, taken)!r}: "
                "with --output, all rows get the same name"
            )
        return json_line({**origin, **(cells or {}), **results})

    def _label(self, name: str) -> str:
        return f"{escape_controls(name)}: " if self._shows_names and not self._line_is_open else ""

    def _warn(self, name: str, result: InputResult) -> None:
        if result.is_truncated:
            print_notice(f"{name}: it was cut to the model's limit")
        if self._revision and result.revision not in (None, self._revision):
            effect = ", and --resume will refuse this output once it takes over" if self._file else ""
            self.note_once(
                f"the model is being updated: revision {result.revision} gives some of the answers{effect}"
            )

    def _write(self, line: str) -> None:
        if self._has_bar and self._is_terminal:
            self._bar.console.out(line)  # This prints above the progress bar.
        else:
            print(line, flush=True)

    def _close_line(self) -> None:
        if self._line_is_open:
            self._line_is_open = False
            print(flush=True)


def _text_of(chunk: msgspec.Raw) -> str | None:
    """Return a chunk's text, or None if it is not a chunk of text."""
    value = msgspec.json.decode(chunk)
    text = value.get("text_output") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None
